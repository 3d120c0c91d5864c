// The folder of --state-dir, from which a restarted job resumes.
#pragma once

#include <filesystem>
#include <set>

#include "launcher/input/options.hpp"
#include "launcher/system/scratch_file.hpp"

namespace roundel::launcher {

/// The folder in which the ranks' commit() saves their state.
class StateFolder {
 public:
  static constexpr const char* kVariable = "ROUNDEL_STATE_DIR";

  /// Makes the folder of --state-dir, or else a temporary one at `fallback`. Throws BadInput.
  StateFolder(const Options& options, const std::string& fallback);
  StateFolder(const StateFolder&) = delete;
  StateFolder& operator=(const StateFolder&) = delete;
  /// A temporary folder is removed, unless it holds the work of a job that has not finished.
  ~StateFolder();

  /// The variables that tell the ranks and their supervisors of the folder.
  [[nodiscard]] const Environment& variables() const { return variables_; }
  /// Whether a commit has come since the last call, or since this was made.
  bool has_new_commit();
  void note_finished() { has_finished_ = true; }

 private:
  /// The lock file of a running job. A killed job leaves it behind, so it does not count as work.
  static constexpr const char* kLock = ".roundel-lock";

  std::filesystem::path path_;
  bool is_temporary_;
  bool has_finished_ = false;
  std::optional<ScratchFile> probe_;
  Environment variables_;
  std::set<std::string> commits_;
};

}  // namespace roundel::launcher
