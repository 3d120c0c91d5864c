#include "launcher/job/mpi_launcher_process.hpp"

#include <fcntl.h>

#include <array>
#include <climits>
#include <csignal>
#include <utility>

namespace roundel::launcher {
namespace {

/// Whether this is a background job of the shell's, which a read of the terminal would stop.
bool is_in_background() {
  const pid_t foreground = tcgetpgrp(STDIN_FILENO);
  return foreground >= 0 && foreground != getpgrp();
}

}  // namespace

MpiLauncherProcess::MpiLauncherProcess(Words arguments, Environment environment, bool reads_input,
                                       Console& console)
    : console_(&console) {
  Pipe output = Pipe::open();
  Pipe errors = Pipe::open();
  // The MPI launcher is outside the terminal's session and will not read from it. So we read the
  // terminal, and forward the input through a pipe.
  Pipe input = !reads_input || isatty(STDIN_FILENO) != 0 ? Pipe::open() : Pipe();
  id_ = spawn({std::move(arguments), std::move(environment),
               input.reader.is_open() ? input.reader.get() : STDIN_FILENO, output.writer.get(),
               errors.writer.get(), SIGTERM, true});
  output_ = std::move(output.reader);
  errors_ = std::move(errors.reader);
  if (reads_input) typing_ = std::move(input.writer);
}

MpiLauncherProcess::~MpiLauncherProcess() { send(SIGTERM); }

void MpiLauncherProcess::watch(Poll& poll) {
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

void MpiLauncherProcess::pass_on_typing() {
  if (is_in_background()) return;
  std::array<char, PIPE_BUF> line{};
  const ssize_t size = read(STDIN_FILENO, line.data(), line.size());
  if (size > 0) typed_.assign(line.data(), static_cast<std::size_t>(size));
  if (size == 0 || (size < 0 && errno != EAGAIN)) typing_ = {};
}

void MpiLauncherProcess::watch_output(Poll& poll) {
  for (Descriptor* stream : {&output_, &errors_}) {
    poll.on(stream->get(), [this, stream] {
      const std::string text = stream->read_some();
      if (is_muted_) return;
      console_->write(Console::kMpiLauncher, stream == &output_ ? STDOUT_FILENO : STDERR_FILENO,
                      text);
    });
  }
}

void MpiLauncherProcess::drain() {
  const Time deadline = now() + std::chrono::seconds(1);
  for (bool has_more = true; has_more && now() < deadline;) {
    Poll poll;
    watch_output(poll);
    has_more = poll.wait_until(now());
  }
}

void MpiLauncherProcess::check() {
  if (!exit_) exit_ = reap_only(id_);
}

bool MpiLauncherProcess::resume_if_stopped() const {
  return !exit_ && has_been_stopped(id_) && kill(-id_, SIGCONT) == 0;
}

void MpiLauncherProcess::send(int signal) const {
  if (!exit_) kill(signal == SIGKILL ? -id_ : id_, signal);
}

}  // namespace roundel::launcher
