// The coroutine type in which collectives are written. They read as straight-line code, yet never
// block the thread that runs them, so any thread can poll one, and one thread can serve many
// process sets.
#pragma once

#include <coroutine>
#include <exception>
#include <utility>

#include "ops/spare_frames.hpp"

namespace roundel {

/// A computation that advances only in poll(). It may `co_await` another Task, or until(...).
/// Whatever it was given by reference must outlive it. One thread at a time.
class [[nodiscard]] Task {
 public:
  struct promise_type;  // NOLINT(readability-identifier-naming): named by the language
  using Frame = std::coroutine_handle<promise_type>;

  /// The state of one coroutine frame. The root is the outermost frame, the one that is polled.
  struct promise_type {
    promise_type* root = this;
    Frame parent;
    std::exception_ptr error;
    // Used on the root alone: the innermost frame, and what it waits for.
    Frame innermost = Frame::from_promise(*this);
    bool (*is_met)(void*) = nullptr;
    void* condition = nullptr;

    // NOLINTNEXTLINE(misc-new-delete-overloads): a coroutine prefers the delete that has a size
    static void* operator new(std::size_t size) { return SpareFrames::take(size); }
    static void operator delete(void* frame, std::size_t size) { SpareFrames::give(frame, size); }

    Task get_return_object() { return Task(Frame::from_promise(*this)); }
    static std::suspend_always initial_suspend() noexcept { return {}; }
    static std::suspend_always final_suspend() noexcept { return {}; }
    static void return_void() {}
    void unhandled_exception() { error = std::current_exception(); }
  };

  Task(Task&& other) noexcept : frame_(std::exchange(other.frame_, nullptr)) {}
  Task(const Task&) = delete;
  Task& operator=(const Task&) = delete;
  Task& operator=(Task&&) = delete;
  ~Task() {
    if (frame_) frame_.destroy();
  }

  [[nodiscard]] bool done() const { return frame_.done(); }

  /// Resumes the task if the condition that it waits for holds, and runs it to its next until() or
  /// its end. Returns whether it resumed. Rethrows the error that ended the task.
  bool poll() {
    promise_type& root = frame_.promise();
    if (done() || (root.is_met != nullptr && !root.is_met(root.condition))) return false;
    root.is_met = nullptr;
    // A loop, not symmetric transfer: that overflows the stack in unoptimised builds.
    while (root.is_met == nullptr && !done()) {
      const Frame running = root.innermost;
      running.resume();
      if (running.done()) root.innermost = running.promise().parent;
    }
    await_resume();
    return true;
  }

  static bool await_ready() noexcept { return false; }
  void await_suspend(Frame parent) noexcept {
    frame_.promise().parent = parent;
    frame_.promise().root = parent.promise().root;
    parent.promise().root->innermost = frame_;
  }
  void await_resume() const {
    if (frame_.promise().error) std::rethrow_exception(frame_.promise().error);
  }

 private:
  explicit Task(Frame frame) : frame_(frame) {}

  Frame frame_;
};

/// The awaitable that until() returns.
template <typename Condition>
struct [[nodiscard]] Until {
  Condition condition;

  static bool await_ready() noexcept { return false; }
  void await_suspend(Task::Frame frame) noexcept {
    Task::promise_type& root = *frame.promise().root;
    root.is_met = [](void* erased) -> bool { return (*static_cast<Condition*>(erased))(); };
    root.condition = &condition;
  }
  static void await_resume() noexcept {}
};

/// Suspends a task until `condition` holds. It ends the current poll() even if the condition holds
/// already, which keeps every poll short.
template <typename Condition>
Until<Condition> until(Condition condition) {
  return {condition};
}

/// Runs two tasks side by side until both have ended. An error in either ends both.
inline Task when_all(Task first, Task second) {
  while (!first.done() || !second.done()) {
    co_await until([&] {
      const bool has_first_moved = first.poll();
      return second.poll() || has_first_moved;
    });
  }
}

}  // namespace roundel
