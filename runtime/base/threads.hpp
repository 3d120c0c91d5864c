// Helpers for the runtime's own threads.
#pragma once

#include <pthread.h>

#include <csignal>
#include <functional>
#include <thread>

namespace roundel {

/// A scope guard: it runs an action when it is destroyed.
template <typename Action>
class AtScopeEnd {
 public:
  explicit AtScopeEnd(Action action) : action_(action) {}
  AtScopeEnd(const AtScopeEnd&) = delete;
  AtScopeEnd& operator=(const AtScopeEnd&) = delete;
  ~AtScopeEnd() { action_(); }

 private:
  Action action_;
};

/// Starts a named thread with all signals blocked. Signals belong to the program's threads, where
/// its handlers expect them.
inline std::thread start_thread(const char* name, std::function<void()> body) {
  sigset_t all;
  sigset_t before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  const AtScopeEnd restore([&] { pthread_sigmask(SIG_SETMASK, &before, nullptr); });
  return std::thread([name, body = std::move(body)] {
    pthread_setname_np(pthread_self(), name);
    body();
  });
}

}  // namespace roundel
