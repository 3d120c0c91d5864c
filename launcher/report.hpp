// The launcher's part in a report. Rank 0 keeps the data in a file, and Python makes the page.
#pragma once

#include "common/report_files.hpp"
#include "launcher/input/options.hpp"

namespace roundel::launcher {

/// One report that the user has asked for. Immutable.
class Report {
 public:
  /// Throws BadInput if the files cannot be written.
  explicit Report(std::string_view page);

  [[nodiscard]] const ReportFiles& files() const { return files_; }
  void ask_ranks_for_it(Options& options) const;
  /// Whether the data has been written since this object was made.
  [[nodiscard]] bool is_fresh() const { return last_written() != written_before_; }

  /// Makes the page and prints its summary, or says why it cannot.
  bool publish() const;  // NOLINT(modernize-use-nodiscard): a job's status does not depend on it
  void publish_after(int job_status) const;

 private:
  [[nodiscard]] std::filesystem::file_time_type last_written() const;

  ReportFiles files_;
  std::filesystem::file_time_type written_before_ = last_written();
};

}  // namespace roundel::launcher
