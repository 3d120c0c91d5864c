#include "launcher/recovery/state_folder.hpp"

#include <fmt/format.h>
#include <sys/stat.h>

#include <algorithm>

#include "common/text.hpp"
#include "launcher/errors.hpp"
#include "launcher/job/console.hpp"
#include "launcher/job/protocol.hpp"

namespace roundel::launcher {
namespace {

/// The files in a folder and its subfolders, where the trials of a sweep commit.
std::vector<std::filesystem::path> files_under(const std::filesystem::path& folder) {
  std::vector<std::filesystem::path> files;
  std::error_code unreadable;
  for (std::filesystem::recursive_directory_iterator entry(
           folder, std::filesystem::directory_options::skip_permission_denied, unreadable);
       entry != end(entry); entry.increment(unreadable)) {
    if (!entry->is_directory(unreadable)) files.push_back(entry->path());
  }
  return files;
}

}  // namespace

StateFolder::StateFolder(const Options& options, const std::string& fallback)
    : is_temporary_(options.recovery.state_folder.empty()) {
  std::error_code failure;
  path_ =
      std::filesystem::absolute(is_temporary_ ? fallback : options.recovery.state_folder, failure);
  if (path_.filename() == ".") path_ = path_.parent_path();
  // Commits are pickles, and loading one runs code, so only the owner may write to the folder.
  if (!is_temporary_) create_directories((path_ / "").parent_path().parent_path(), failure);
  if (!failure && mkdir(path_.c_str(), S_IRWXU) != 0) {
    const std::error_code refusal(errno, std::generic_category());
    if (is_temporary_ || refusal != std::errc::file_exists) {
      failure = refusal;
    } else if (!is_directory(path_, failure)) {
      failure = make_error_code(std::errc::not_a_directory);
    }
  }
  if (!failure && access(path_.c_str(), W_OK) != 0) failure = {errno, std::generic_category()};
  if (failure) {
    throw BadInput(
        fmt::format("cannot keep the job's state in {}: {}. Name another folder with --state-dir",
                    path_.native(), failure.message()));
  }
  has_new_commit();
  variables_[kVariable] = path_;
  if (!options.is_elastic()) return;
  variables_[Hello::kProbeVariable] = path_ / (".probe-" + random_token().substr(0, 12));
  probe_.emplace(variables_[Hello::kProbeVariable], "");
}

bool StateFolder::has_new_commit() {
  const std::size_t known = commits_.size();
  for (const std::filesystem::path& file : files_under(path_)) {
    if (file.extension() == ".zip") commits_.insert(file);
  }
  return commits_.size() > known;
}

StateFolder::~StateFolder() {
  probe_.reset();
  if (!is_temporary_) return;
  std::error_code ignored;
  const auto is_lock = [](const std::filesystem::path& file) { return file.filename() == kLock; };
  if (has_finished_ || std::ranges::all_of(files_under(path_), is_lock)) {
    remove_all(path_, ignored);
  } else {
    say("to resume from the last commit, add: --state-dir " +
        join_shell_words(Words{path_.native()}));
  }
}

}  // namespace roundel::launcher
