// Where a job's text goes: standard output and error, and a file for each rank if asked.
#pragma once

#include "launcher/input/options.hpp"
#include "launcher/job/line_merger.hpp"
#include "launcher/job/output_files.hpp"

namespace roundel::launcher {

/// Prints a message of the launcher's on standard error. While a job runs, use Console::note().
void say(std::string_view message);

/// Writes the output of the ranks, the MPI launcher and the launcher itself, tagged with its
/// source.
class Console {
 public:
  static constexpr int kMpiLauncher = -1;  // in place of a rank

  /// Throws BadInput if the files for the ranks cannot be made.
  Console(const Options& options, int ranks, std::size_t most_open_files);

  /// Writes what a rank has printed. `descriptor` is STDOUT_FILENO or STDERR_FILENO.
  void write(int rank, int descriptor, std::string_view text);
  /// Writes a line of the launcher's own.
  void note(std::string_view message);
  /// Shows the partial lines that have waited long enough. Returns when to call it again.
  Time flush();
  void finish();

  /// From now on, output is dropped if its reader is too slow. Until then a write waits for the
  /// reader, unless a terminating signal is pending.
  void stop_waiting_for_readers() { drops_slow_output_ = true; }
  /// Whether the reader of our output has closed its pipe, as `head` does.
  [[nodiscard]] bool has_lost_reader() const { return has_lost_reader_; }
  /// The size of the terminal, less the width of a tag: columns, then rows.
  [[nodiscard]] std::pair<int, int> terminal_size() const;

 private:
  static constexpr int kLauncher = -2;

  [[nodiscard]] std::string tag(int rank) const;
  bool wait_until_writable(int descriptor);
  void emit(int descriptor, std::string_view text);
  void note_failed_write();

  bool has_tags_;
  bool has_timestamps_;
  std::size_t rank_width_;
  std::vector<LineMerger> mergers_;  // stdout's and then stderr's, or one if they share a file
  std::optional<OutputFiles> files_;
  std::set<int> stalled_;
  bool drops_slow_output_ = false;
  bool has_lost_reader_ = false;
  bool has_reported_loss_ = false;
};

}  // namespace roundel::launcher
