// The threads of the program that might yet submit something, and so end a wait.
#pragma once

#include <memory>
#include <mutex>
#include <thread>
#include <vector>

namespace roundel::watchdog {

/// Marks the calling thread as one of a framework's, such as autograd's, which works only while the
/// program's leading thread waits for it. It is never enrolled, and its waits are that thread's.
void become_helper_thread();
bool is_helper_thread();

/// The same for a while, since an executor may also borrow the program's own thread.
class HelperScope {
 public:
  HelperScope();
  HelperScope(const HelperScope&) = delete;
  HelperScope& operator=(const HelperScope&) = delete;
  ~HelperScope();

 private:
  bool was_helper_;
};

/// The live threads that have submitted. Any thread may call anything.
class Submitters {
 public:
  Submitters();

  /// These two are for the calling thread. Only the first call takes a lock.
  void enrol();
  void retire();

  [[nodiscard]] std::vector<std::thread::id> alive() const;

 private:
  using Pass = std::weak_ptr<const std::thread::id>;  // expires with its thread

  std::uint64_t id_;
  mutable std::mutex mutex_;
  std::vector<Pass> passes_;
};

}  // namespace roundel::watchdog
