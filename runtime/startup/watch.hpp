// Says which step a slow init() is waiting in. MPI_Init cannot be polled, so it takes a thread.
#pragma once

#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <functional>
#include <mutex>
#include <string>
#include <thread>

namespace roundel {

/// The thread that makes it calls enter(). `report` is called on another, which ends with this.
class StartupWatch {
 public:
  using Seconds = std::chrono::duration<double>;
  using Report = std::function<void(const std::string& message, bool is_past_limit)>;

  enum class Step : std::uint8_t { kMpiInit, kOtherRanks, kFirstMessages, kSetUp };

  /// Reports after `patience` and at each doubling of it, and last at `limit`, unless that is 0.
  StartupWatch(Seconds patience, Seconds limit, Report report);
  StartupWatch(const StartupWatch&) = delete;
  StartupWatch& operator=(const StartupWatch&) = delete;
  ~StartupWatch();

  void enter(Step step);

 private:
  void watch(Seconds patience, Seconds limit, const Report& report);

  std::mutex mutex_;
  std::condition_variable ended_;
  bool has_ended_ = false;
  Step step_ = Step::kMpiInit;
  std::thread thread_;
};

}  // namespace roundel
