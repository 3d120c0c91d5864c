// Where a job's text goes: standard output and error, and a file for each rank if asked.
#pragma once

#include "launcher/input/options.hpp"
#include "launcher/job/screen.hpp"

namespace roundel::launcher {

/// A line of the launcher's own on standard error, for when no job is running.
void say(std::string_view message);

class Console {
 public:
  static constexpr int kDriver = -1;  // in place of a rank

  /// Throws BadInput if the files for the ranks cannot be made.
  Console(const Options& options, int ranks);

  /// `descriptor` is that of standard output or of standard error.
  void write(int rank, int descriptor, std::string_view text);
  void note(std::string_view message);
  /// Returns when to call it again.
  Time flush();
  void finish();

  /// A write waits for a slow reader, unless this has been called or a signal to end is pending.
  void stop_waiting_for_readers() { is_in_hurry_ = true; }
  /// Whether what reads standard output has gone, as `head` does.
  [[nodiscard]] bool has_lost_reader() const { return has_lost_reader_; }
  /// What a tag leaves of the terminal: columns, then rows.
  [[nodiscard]] std::pair<int, int> room() const;

 private:
  static constexpr int kLauncher = -2;

  [[nodiscard]] std::string tag(int rank) const;
  void open_files(const std::string& folder, int ranks, int mode);
  bool wait_for_room(int descriptor);
  void emit(int descriptor, std::string_view text);
  void note_failed_write();

  bool has_tags_;
  bool has_timestamps_;
  std::size_t rank_width_;
  std::vector<Screen> screens_;    // one, or that of standard output and then that of errors
  std::vector<Descriptor> files_;  // two for each rank
  std::set<int> stalled_;
  bool is_in_hurry_ = false;
  bool has_lost_reader_ = false;
  bool has_reported_loss_ = false;
};

}  // namespace roundel::launcher
