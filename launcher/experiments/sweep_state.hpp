// A sweep's folder, and its record of the trials. docs/sweep.md has the format.
#pragma once

#include <filesystem>
#include <map>
#include <span>
#include <utility>

#include "launcher/experiments/sources.hpp"
#include "launcher/input/trials.hpp"
#include "launcher/system/descriptor.hpp"

namespace roundel::launcher {

/// The result of a trial that has run to its end. A plain value.
struct TrialEnd {
  int status = 0;
  double seconds = 0;
  std::string host;
  Pairs metrics;
};

/// A trial of a sweep, with all that is known of it. A plain value.
struct TrialRecord {
  Trial trial;
  int number = 0;  // from 1, and the same whenever the sweep is resumed
  int ranks = 1;
  int attempts = 0;  // how many times it has started
  /// Its ROUNDEL_TRIAL_SUBFOLDER, which it gets when it first starts.
  std::string subfolder{};
  Sources sources{};
  /// The checkpoints and commits of other runs that its attempts have started from.
  Words started_from{};
  std::optional<TrialEnd> end{};
};

/// Reads and writes a sweep's state.jsonl. Lines are only added, and each holds the whole record of
/// a trial, so a damaged line costs no result but its own. A method that writes throws LaunchError.
class SweepState {
 public:
  /// Locks the folder. Throws BadInput if it is in use, is not a sweep's, or cannot be read. With
  /// `is_read_only`, nothing is made or changed.
  SweepState(std::filesystem::path folder, bool is_read_only);

  /// Moves out the records that the folder had when it was opened, by trial number. A record's
  /// command is empty if the line that held it was damaged.
  std::map<int, TrialRecord> take_records() { return std::exchange(records_, {}); }
  /// Stores trials' records, in place of their earlier ones. Throws BadInput for a command that is
  /// not UTF-8.
  void record(std::span<const TrialRecord> entries);
  /// Waits until all that is stored is on the disk.
  void sync();

  /// The numbers of the lines that could not be read.
  [[nodiscard]] const std::vector<int>& damaged_lines() const { return damaged_lines_; }
  [[nodiscard]] const std::filesystem::path& folder() const { return folder_; }
  [[nodiscard]] const std::filesystem::path& path() const { return path_; }
  [[nodiscard]] std::filesystem::path log_of(const TrialRecord& entry) const;

 private:
  void open_and_lock();
  /// Returns whether the text has a header.
  bool read(std::string_view text);
  void append(std::string lines);
  [[noreturn]] void fail_to_write() const;

  std::filesystem::path folder_;
  std::filesystem::path path_ = folder_ / "state.jsonl";
  Descriptor file_;
  std::uintmax_t size_ = 0;  // of the file, as this sweep last left it
  bool is_mid_line_ = false;
  std::map<int, TrialRecord> records_;
  std::vector<int> damaged_lines_;
};

}  // namespace roundel::launcher
