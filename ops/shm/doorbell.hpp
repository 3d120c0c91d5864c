// Sleeping until another thread or process has news.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>

namespace roundel::shm {

/// A futex on which a thread sleeps until another thread or process rings it.
///
/// To avoid a lost wake-up, the sleeper calls arm(), checks its condition once more, and then calls
/// sleep(). The waker changes the condition first, and then calls ring(). Both must access the
/// condition with sequential consistency, or under a mutex. Any thread of any process may call
/// anything. All-zero bytes are a valid Doorbell.
class Doorbell {
 public:
  [[nodiscard]] std::uint32_t arm() { return word_.fetch_or(kArmed) | kArmed; }

  /// Returns at once if the bell has rung since arm() gave `token`. May also return early.
  void sleep(std::uint32_t token, std::chrono::nanoseconds limit);

  /// Costs one load unless the bell is armed.
  void ring() {
    const std::uint32_t word = word_.load();
    if ((word & kArmed) != 0) wake(word);
  }

 private:
  static constexpr std::uint32_t kArmed = 1;  // the other bits count rings

  void wake(std::uint32_t word);

  std::atomic<std::uint32_t> word_{0};
};

}  // namespace roundel::shm
