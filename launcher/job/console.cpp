#include "launcher/job/console.hpp"

#include <fmt/format.h>
#include <sys/ioctl.h>
#include <sys/stat.h>

#include <array>
#include <climits>
#include <csignal>
#include <ctime>
#include <utility>

#include "common/text.hpp"

namespace roundel::launcher {
namespace {

constexpr std::string_view kOwnTag = "roundel: ";

bool do_streams_share_a_file() {
  struct stat output {};
  struct stat errors {};
  return fstat(STDOUT_FILENO, &output) == 0 && fstat(STDERR_FILENO, &errors) == 0 &&
         output.st_dev == errors.st_dev && output.st_ino == errors.st_ino;
}

bool is_told_to_end() {
  sigset_t pending;
  sigpending(&pending);
  for (const int number : {SIGINT, SIGTERM, SIGHUP, SIGQUIT}) {
    if (sigismember(&pending, number) == 1) return true;
  }
  return false;
}

std::string timestamp() {
  const std::time_t seconds = std::time(nullptr);
  std::tm local{};
  std::array<char, 32> text{};
  std::strftime(text.data(), text.size(), "%F %T ", localtime_r(&seconds, &local));
  return text.data();
}

}  // namespace

void say(std::string_view message) {
  write_all(STDERR_FILENO, fmt::format("{}{}\n", kOwnTag, message));
}

Console::Console(const Options& options, int ranks, std::size_t most_open_files)
    : has_tags_(options.tags_output),
      has_timestamps_(options.timestamps),
      rank_width_(std::to_string(ranks - 1).size()) {
  for (const int descriptor : {STDOUT_FILENO, STDERR_FILENO}) {
    mergers_.emplace_back(
        isatty(descriptor) != 0, [this](int rank) { return tag(rank); },
        [this](int target, std::string_view text) { emit(target, text); });
    if (do_streams_share_a_file()) break;
  }
  if (!options.output_folder.empty()) files_.emplace(options, ranks, most_open_files);
}

std::string Console::tag(int rank) const {
  const std::string time = has_timestamps_ ? timestamp() : "";
  if (rank == kLauncher) return time + std::string(kOwnTag);
  return rank == kMpiLauncher || !has_tags_ ? time
                                            : fmt::format("{}[{:{}}] ", time, rank, rank_width_);
}

void Console::write(int rank, int descriptor, std::string_view text) {
  const bool is_output = descriptor == STDOUT_FILENO;
  (is_output ? mergers_.front() : mergers_.back()).write({rank, descriptor}, text, now());
  if (rank < 0 || !files_) return;
  if (!files_->with_file(rank, descriptor, [&](int file) { emit(file, text); }))
    note_failed_write();
}

bool Console::wait_until_writable(int descriptor) {
  constexpr int kPollMilliseconds = 500;
  for (pollfd room{descriptor, POLLOUT, 0};;) {
    if (poll(&room, 1, stalled_.contains(descriptor) ? 0 : kPollMilliseconds) > 0) return true;
    if (drops_slow_output_ || is_told_to_end()) break;
  }
  stalled_.insert(descriptor);
  return false;
}

void Console::emit(int descriptor, std::string_view text) {
  // A pipe that is writable has room for PIPE_BUF bytes, so no write blocks.
  while (!text.empty()) {
    if (!wait_until_writable(descriptor)) return;
    const std::string_view piece = text.substr(0, PIPE_BUF);
    if (!write_all(descriptor, piece)) return note_failed_write();
    text.remove_prefix(piece.size());
  }
}

void Console::note_failed_write() {
  if (errno == EPIPE) {
    has_lost_reader_ = true;
  } else if (!std::exchange(has_reported_loss_, true)) {
    say("the job goes on, but some of its output cannot be written and is being lost: " +
        error_text(errno));
  }
}

void Console::note(std::string_view message) {
  write(kLauncher, STDERR_FILENO, fmt::format("{}\n", message));
}

Time Console::flush() {
  Time next = kNever;
  for (LineMerger& merger : mergers_) next = std::min(next, merger.flush(now()));
  return next;
}

void Console::finish() {
  for (LineMerger& merger : mergers_) merger.finish();
}

std::pair<int, int> Console::terminal_size() const {
  winsize size{};
  if (ioctl(STDERR_FILENO, TIOCGWINSZ, &size) != 0) ioctl(STDOUT_FILENO, TIOCGWINSZ, &size);
  const int columns = size.ws_col == 0 ? 80 : size.ws_col;
  return {std::max(columns - static_cast<int>(tag(0).size()), 1),
          size.ws_row == 0 ? 24 : size.ws_row};
}

}  // namespace roundel::launcher
