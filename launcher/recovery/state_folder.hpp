// Where the ranks' commits go.
#pragma once

#include <filesystem>
#include <set>

#include "launcher/input/options.hpp"
#include "launcher/system/scratch_file.hpp"

namespace roundel::launcher {

class StateFolder {
 public:
  static constexpr const char* kVariable = "ROUNDEL_STATE_DIR";

  /// Makes the folder of --state-dir, or else one of its own at `fallback`. Throws BadInput.
  StateFolder(const Options& options, const std::string& fallback);
  StateFolder(const StateFolder&) = delete;
  StateFolder& operator=(const StateFolder&) = delete;
  /// One of its own is removed, unless it holds the work of a job that has not finished.
  ~StateFolder();

  /// For the ranks and their supervisors.
  [[nodiscard]] const Environment& variables() const { return variables_; }
  /// Whether a commit has come since the last call, or since this was made.
  bool has_new_commit();
  void note_finished() { has_finished_ = true; }

 private:
  std::filesystem::path path_;
  bool is_own_;
  bool has_finished_ = false;
  std::optional<ScratchFile> probe_;
  Environment variables_;
  std::set<std::string> commits_;
};

}  // namespace roundel::launcher
