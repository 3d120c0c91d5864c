// A sweep's folder, and its record of the trials that have ended. docs/sweep.md has the format.
#pragma once

#include <filesystem>
#include <map>

#include "launcher/input/trials.hpp"
#include "launcher/system/descriptor.hpp"

namespace roundel::launcher {

/// A plain value.
struct TrialEnd {
  int status = 0;
  double seconds = 0;
  std::string host;
  Pairs metrics;
};

/// A plain value.
struct Entry {
  Trial trial;
  int number = 0;  // from 1, and the same whenever the sweep is resumed
  std::optional<TrialEnd> end{};
};

/// It only appends, so a kill can spoil no more than the last line, which is then dropped.
class Journal {
 public:
  static constexpr int kVersion = 1;

  /// Locks the folder. Throws BadInput if it is in use, or is not a sweep's. With `is_read_only`,
  /// nothing is made or changed.
  Journal(std::filesystem::path folder, bool is_read_only);

  /// A trial is known by its command and its ranks, so others can be added and removed around it.
  std::vector<Entry> enrol(std::vector<Trial> trials, int ranks);
  /// Throws LaunchError, as the one above does.
  void record(const Entry& entry);

  [[nodiscard]] std::size_t count_ended_but_not_enrolled() const;
  [[nodiscard]] const std::filesystem::path& folder() const { return folder_; }
  [[nodiscard]] std::filesystem::path log_of(const Entry& entry) const;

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
