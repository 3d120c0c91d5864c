// A sweep's folder, and its record of the trials that have ended. docs/sweep.md has the format.
#pragma once

#include <filesystem>
#include <map>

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

/// A trial of a sweep, with its number and, once it has ended, its result. A plain value.
struct TrialRecord {
  Trial trial;
  int number = 0;  // from 1, and the same whenever the sweep is resumed
  std::optional<TrialEnd> end{};
};

/// Reads and writes a sweep's state.jsonl. The file is only appended to, so a kill can spoil no
/// more than the last line, which is then dropped.
class SweepState {
 public:
  static constexpr int kVersion = 1;

  /// Locks the folder. Throws BadInput if it is in use, or is not a sweep's. With `is_read_only`,
  /// nothing is made or changed.
  SweepState(std::filesystem::path folder, bool is_read_only);

  /// Numbers the trials, stores those that are new, and finds the results of those that have ended.
  /// A trial is identified by its command and its ranks, so others can be added and removed around
  /// it. Throws BadInput or LaunchError.
  std::vector<TrialRecord> register_trials(std::vector<Trial> trials, int ranks);
  /// Stores the result of a trial that has ended. Throws LaunchError.
  void record(const TrialRecord& entry);

  /// Counts the trials that have ended in this folder, but were not passed to register_trials().
  [[nodiscard]] std::size_t count_ended_but_unlisted() const;
  [[nodiscard]] const std::filesystem::path& folder() const { return folder_; }
  [[nodiscard]] std::filesystem::path log_of(const TrialRecord& entry) const;

 private:
  void read(const std::string& text);
  void append(const std::string& lines);

  std::filesystem::path folder_;
  std::filesystem::path path_ = folder_ / "state.jsonl";
  Descriptor file_;
  std::multimap<std::pair<Words, int>, int> numbers_;
  std::map<int, TrialEnd> ends_;
  int last_number_ = 0;
};

}  // namespace roundel::launcher
