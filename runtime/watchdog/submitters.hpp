// Tracks the program's threads that might still submit an operation. A rank cannot be deadlocked
// while one of them is running.
#pragma once

#include <memory>
#include <mutex>
#include <thread>
#include <vector>

namespace roundel::watchdog {

/// Marks the calling thread as a framework's helper, such as autograd's thread, which works only
/// while the program's leading thread waits for it. A helper is never enrolled in Submitters, and
/// its waits count as those of the leading thread.
void become_helper_thread();
bool is_helper_thread();

/// Marks the calling thread as a helper for one scope. A framework's executor needs that, since it
/// may also run on the program's own thread.
class HelperScope {
 public:
  HelperScope();
  HelperScope(const HelperScope&) = delete;
  HelperScope& operator=(const HelperScope&) = delete;
  ~HelperScope();

 private:
  bool was_helper_;
};

/// The live threads that have submitted an operation. Any thread may call anything.
class Submitters {
 public:
  Submitters();

  /// Add or remove the calling thread. Only a thread's first enrol() takes a lock.
  void enrol();
  void retire();

  [[nodiscard]] std::vector<std::thread::id> alive() const;

 private:
  using ThreadToken = std::weak_ptr<const std::thread::id>;  // expires with its thread

  std::uint64_t id_;
  mutable std::mutex mutex_;
  std::vector<ThreadToken> tokens_;
};

}  // namespace roundel::watchdog
