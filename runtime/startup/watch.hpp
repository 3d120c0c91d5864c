// Reports which stage a slow init() is waiting in. MPI_Init cannot be polled, so this takes a
// thread.
#pragma once

#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <functional>
#include <mutex>
#include <string>
#include <thread>

namespace roundel {

/// A timer thread that runs for as long as init() does. The thread that constructs it calls
/// enter(). `report` is called on the timer thread, which the destructor ends.
class StartupWatch {
 public:
  using Seconds = std::chrono::duration<double>;
  using Reporter = std::function<void(const std::string& message, bool is_past_limit)>;

  /// What init() is waiting for.
  enum class Stage : std::uint8_t { kMpiInit, kOtherRanks, kFirstMessages, kSetUp };

  /// Reports after `first_warning` and at each doubling of that time. Unless `limit` is 0, the last
  /// report comes at `limit`.
  StartupWatch(Seconds first_warning, Seconds limit, Reporter report);
  StartupWatch(const StartupWatch&) = delete;
  StartupWatch& operator=(const StartupWatch&) = delete;
  ~StartupWatch();

  void enter(Stage stage);

 private:
  void watch(Seconds first_warning, Seconds limit, const Reporter& report);

  std::mutex mutex_;
  std::condition_variable ended_;
  bool has_ended_ = false;
  Stage stage_ = Stage::kMpiInit;
  std::thread thread_;
};

}  // namespace roundel
