#include "ops/shm/doorbell.hpp"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <climits>
#include <ctime>

namespace roundel::shm {

void Doorbell::sleep(std::uint32_t token, std::chrono::nanoseconds limit) {
  if (limit.count() <= 0) return;
  const auto seconds = std::chrono::duration_cast<std::chrono::seconds>(limit);
  const timespec timeout{seconds.count(), (limit - seconds).count()};
  syscall(SYS_futex, &word_, FUTEX_WAIT, token, &timeout, nullptr, 0);
}

void Doorbell::wake(std::uint32_t word) {
  // Whoever wins the exchange wakes every sleeper, so the loser has nothing left to do.
  if (word_.compare_exchange_strong(word, word + 1)) {
    syscall(SYS_futex, &word_, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
  }
}

}  // namespace roundel::shm
