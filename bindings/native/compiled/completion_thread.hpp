// A thread that waits for operations and runs their callbacks, so that the threads of TensorFlow's
// executor never block.
#pragma once

#include <condition_variable>
#include <list>

#include "runtime/api/runtime.hpp"

namespace roundel::compiled {

/// Any thread may call anything. The one instance is never destroyed.
class CompletionThread {
 public:
  static CompletionThread& get();

  /// Runs `callback` on this thread once `work` has ended, on the GPU too, even if earlier work has
  /// not.
  void add(Work work, std::function<void(const Operation&)> callback);

 private:
  struct Entry {
    Work work;
    std::function<void(const Operation&)> callback;
  };

  CompletionThread();
  [[noreturn]] void serve();
  /// Returns when an entry may have ended, or a new one has been added.
  void wait_for_any(const std::list<Entry>& in_flight);

  std::mutex mutex_;
  std::condition_variable arrival_;
  std::list<Entry> added_;
  std::atomic<bool> has_added_{false};
};

}  // namespace roundel::compiled
