// Waits for operations on behalf of an executor whose own threads must not block.
#pragma once

#include <condition_variable>

#include "runtime/api/runtime.hpp"

namespace roundel::compiled {

/// Any thread may call anything. There is one, which is never destroyed.
class Finisher {
 public:
  static Finisher& get();

  /// Runs `then` on the finisher's thread once the operation is done, whatever came before it.
  void add(Work work, std::function<void(const Operation&)> then);

 private:
  struct Entry {
    Work work;
    std::function<void(const Operation&)> then;
  };

  Finisher();
  [[noreturn]] void serve();
  void await_news(const std::list<Entry>& in_flight);

  std::mutex mutex_;
  std::condition_variable arrival_;
  std::list<Entry> inbox_;
  std::atomic<bool> has_mail_{false};
};

}  // namespace roundel::compiled
