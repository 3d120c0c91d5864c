#include "launcher/system/descriptor.hpp"

#include <fcntl.h>
#include <sys/ioctl.h>
#include <sys/signalfd.h>
#include <termios.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <cstdint>
#include <system_error>

namespace roundel::launcher {

int checked(int result, const char* call) {
  if (result < 0) throw std::system_error(errno, std::generic_category(), call);
  return result;
}

std::string Descriptor::read_some() {
  std::array<char, 65536> block;
  const ssize_t size = read(number_, block.data(), block.size());
  if (size > 0) return {block.data(), static_cast<std::size_t>(size)};
  if (size == 0 || (errno != EAGAIN && errno != EINTR)) *this = {};
  return {};
}

bool write_all(int descriptor, std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t size = write(descriptor, bytes.data(), bytes.size());
    if (size >= 0) {
      bytes.remove_prefix(static_cast<std::size_t>(size));
    } else if (errno == EAGAIN) {
      pollfd room{descriptor, POLLOUT, 0};
      poll(&room, 1, -1);
    } else if (errno != EINTR) {
      return false;
    }
  }
  return true;
}

Pipe Pipe::open() {
  std::array<int, 2> ends{};
  checked(pipe2(ends.data(), O_CLOEXEC), "pipe");
  return {Descriptor(ends[0]), Descriptor(ends[1])};
}

Pipe Pipe::open_terminal(int columns, int rows) {
  constexpr int kMode = O_RDWR | O_NOCTTY | O_CLOEXEC;
  Descriptor master(posix_openpt(kMode));
  std::array<char, 64> name{};
  if (!master.is_open() || unlockpt(master.get()) != 0 ||
      ptsname_r(master.get(), name.data(), name.size()) != 0) {
    return open();
  }
  Descriptor slave(::open(name.data(), kMode));
  termios mode{};
  if (!slave.is_open() || tcgetattr(slave.get(), &mode) != 0) return open();
  cfmakeraw(&mode);
  tcsetattr(slave.get(), TCSANOW, &mode);
  const winsize size{static_cast<unsigned short>(rows), static_cast<unsigned short>(columns), 0, 0};
  ioctl(slave.get(), TIOCSWINSZ, &size);
  return {std::move(master), std::move(slave)};
}

void Poll::on(int descriptor, std::function<void()> handler, short events) {
  if (descriptor < 0) return;
  watched_.push_back({descriptor, events, 0});
  handlers_.push_back(std::move(handler));
}

bool Poll::wait_until(Time deadline) {
  using std::chrono::milliseconds;
  const Time start = now();
  const auto left = std::chrono::ceil<milliseconds>(std::max(deadline, start) - start).count();
  const int timeout = deadline == kNever ? -1 : static_cast<int>(std::min<long>(left, INT32_MAX));
  const int ready = poll(watched_.data(), watched_.size(), timeout);
  if (ready < 0 && errno != EINTR) checked(ready, "poll");
  for (std::size_t index = 0; index < watched_.size(); ++index) {
    if (watched_[index].revents != 0) handlers_[index]();
  }
  return ready > 0;
}

Signals::Signals(const std::vector<int>& numbers) {
  sigset_t set;
  sigemptyset(&set);
  for (const int number : numbers) sigaddset(&set, number);
  pthread_sigmask(SIG_BLOCK, &set, nullptr);
  descriptor_ = Descriptor(checked(signalfd(-1, &set, SFD_CLOEXEC | SFD_NONBLOCK), "signalfd"));
}

void Signals::unblock_all() {
  sigset_t none;
  sigemptyset(&none);
  pthread_sigmask(SIG_SETMASK, &none, nullptr);
}

std::optional<int> Signals::take() {
  signalfd_siginfo info{};
  if (read(descriptor_.get(), &info, sizeof info) != sizeof info) return {};
  return static_cast<int>(info.ssi_signo);
}

}  // namespace roundel::launcher
