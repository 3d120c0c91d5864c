// The implementation of a simulated CUDA stream.
#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <future>
#include <random>
#include <thread>

namespace roundel::test {

class SimulatedGraph;

/// A thread that runs queued work in order, with seeded random delays. Any thread may call
/// anything.
class Queue {
 public:
  using Time = std::chrono::steady_clock::time_point;
  using Mark = std::shared_future<Time>;

  Queue(int ordinal, std::uint64_t seed) : ordinal_(ordinal), random_(seed) {}
  Queue(const Queue&) = delete;
  Queue& operator=(const Queue&) = delete;
  ~Queue() {
    push(nullptr);
    thread_.join();
  }

  [[nodiscard]] int ordinal() const { return ordinal_; }

  void push(std::function<void()> work) {
    const std::lock_guard lock(mutex_);
    work_.push_back(std::move(work));
    has_work_.notify_one();
  }

  /// Returns a future that is ready once all work pushed so far is done, like a recorded event.
  Mark mark() {
    const auto reached = std::make_shared<std::promise<Time>>();
    Mark result = reached->get_future();
    push([reached] { reached->set_value(Time::clock::now()); });
    return result;
  }

  /// Blocks the stream at this point until the returned promise is fulfilled.
  std::promise<void> hold() {
    std::promise<void> gate;
    push([opened = gate.get_future().share()] { opened.wait(); });
    return gate;
  }

  /// NCCL has accepted work for this stream, and has not put it there yet.
  std::atomic<bool> awaits_nccl{false};
  /// The graph that is capturing the stream, if any.
  std::atomic<SimulatedGraph*> capture{nullptr};
  /// Whether the stream belongs to the user's program, and not to Roundel.
  std::atomic<bool> is_the_programs{false};

 private:
  void run() {
    while (const std::function<void()> work = pop()) {
      if (random_() % 4 == 0)
        std::this_thread::sleep_for(std::chrono::microseconds(random_() % 300));
      work();
    }
  }

  std::function<void()> pop() {
    std::unique_lock lock(mutex_);
    has_work_.wait(lock, [this] { return !work_.empty(); });
    std::function<void()> work = std::move(work_.front());
    work_.pop_front();
    return work;
  }

  int ordinal_;
  std::mt19937_64 random_;
  std::mutex mutex_;
  std::condition_variable has_work_;
  std::deque<std::function<void()>> work_;
  std::thread thread_{[this] { run(); }};
};

}  // namespace roundel::test
