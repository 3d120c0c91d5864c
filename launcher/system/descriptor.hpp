// File descriptors, and waiting on several. Failures of the system throw std::system_error.
#pragma once

#include <poll.h>
#include <unistd.h>

#include <chrono>
#include <functional>
#include <optional>
#include <string>
#include <utility>
#include <vector>

namespace roundel::launcher {

// The launcher has one thread, so none of its types has a lock.

using Time = std::chrono::steady_clock::time_point;
inline constexpr Time kNever = Time::max();
inline Time now() { return std::chrono::steady_clock::now(); }

/// Returns the `result` of a system call, or throws for errno if it is negative.
int checked(int result, const char* call);

/// Owns a file descriptor, and closes it.
class Descriptor {
 public:
  Descriptor() = default;
  explicit Descriptor(int number) : number_(number) {}
  Descriptor(Descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  Descriptor& operator=(Descriptor other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }
  ~Descriptor() {
    if (is_open()) close(number_);
  }

  [[nodiscard]] bool is_open() const { return number_ >= 0; }
  [[nodiscard]] int get() const { return number_; }

  /// Reads what has arrived. At the end of the data, or after an error, it closes the descriptor.
  std::string read_some();

 private:
  int number_ = -1;
};

/// Blocks until all is written. If that fails it returns false, and errno says why.
bool write_all(int descriptor, std::string_view bytes);

/// The two ends of a pipe or a pseudo-terminal. Both are closed on exec.
struct Pipe {
  static Pipe open();
  /// Opens a raw pseudo-terminal, at which programs do not buffer their output, or a pipe if that
  /// fails.
  static Pipe open_terminal(int columns, int rows);

  Descriptor reader;
  Descriptor writer;
};

/// One iteration of an event loop: a call of poll(), with a handler for each descriptor.
class Poll {
 public:
  /// A descriptor that is closed is skipped.
  void on(int descriptor, std::function<void()> handler, short events = POLLIN);
  /// Waits, calls the handlers of the descriptors that are ready, in order, and returns whether
  /// there were any.
  bool wait_until(Time deadline);

 private:
  std::vector<pollfd> watched_;
  std::vector<std::function<void()>> handlers_;
};

/// A signalfd: it blocks the signals and makes them readable instead. They stay blocked after it is
/// destroyed.
class Signals {
 public:
  explicit Signals(const std::vector<int>& numbers);
  static void unblock_all();

  [[nodiscard]] int descriptor() const { return descriptor_.get(); }
  std::optional<int> take();

 private:
  Descriptor descriptor_;
};

}  // namespace roundel::launcher
