#include "launcher/job/driver_process.hpp"

#include <fcntl.h>

#include <array>
#include <climits>
#include <csignal>
#include <utility>

namespace roundel::launcher {
namespace {

/// From there, a read of the terminal would stop us.
bool is_in_background() {
  const pid_t foreground = tcgetpgrp(STDIN_FILENO);
  return foreground >= 0 && foreground != getpgrp();
}

}  // namespace

DriverProcess::DriverProcess(Words arguments, Environment environment, bool reads_input,
                             Console& console)
    : console_(&console) {
  Pipe output = Pipe::open();
  Pipe errors = Pipe::open();
  // Outside the terminal's session it would not read from that, so we do.
  Pipe input = !reads_input || isatty(STDIN_FILENO) != 0 ? Pipe::open() : Pipe();
  id_ = spawn({std::move(arguments), std::move(environment),
               input.reader.is_open() ? input.reader.get() : STDIN_FILENO, output.writer.get(),
               errors.writer.get(), SIGTERM, true});
  output_ = std::move(output.reader);
  errors_ = std::move(errors.reader);
  if (reads_input) typing_ = std::move(input.writer);
}

DriverProcess::~DriverProcess() { send(SIGTERM); }

void DriverProcess::watch(Poll& poll) {
  watch_output(poll);
  if (!typing_.is_open()) return;
  if (!typed_.empty()) {
    poll.on(
        typing_.get(),
        [this] {
          if (!write_all(typing_.get(), std::exchange(typed_, {}))) typing_ = {};
        },
        POLLOUT);
  } else if (!is_in_background()) {
    poll.on(STDIN_FILENO, [this] { pass_on_typing(); });
  }
}

void DriverProcess::pass_on_typing() {
  if (is_in_background()) return;
  std::array<char, PIPE_BUF> line{};
  const ssize_t size = read(STDIN_FILENO, line.data(), line.size());
  if (size > 0) typed_.assign(line.data(), static_cast<std::size_t>(size));
  if (size == 0 || (size < 0 && errno != EAGAIN)) typing_ = {};
}

void DriverProcess::watch_output(Poll& poll) {
  for (Descriptor* stream : {&output_, &errors_}) {
    poll.on(stream->get(), [this, stream] {
      const std::string text = stream->read_some();
      if (is_muted_) return;
      console_->write(Console::kDriver, stream == &output_ ? STDOUT_FILENO : STDERR_FILENO, text);
    });
  }
}

void DriverProcess::drain() {
  const Time deadline = now() + std::chrono::seconds(1);
  for (bool has_more = true; has_more && now() < deadline;) {
    Poll poll;
    watch_output(poll);
    has_more = poll.wait_until(now());
  }
}

void DriverProcess::check() {
  if (!exit_) exit_ = reap_only(id_);
}

void DriverProcess::send(int signal) const {
  if (!exit_) kill(signal == SIGKILL ? -id_ : id_, signal);
}

}  // namespace roundel::launcher
