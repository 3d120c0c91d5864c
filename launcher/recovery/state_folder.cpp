#include "launcher/recovery/state_folder.hpp"

#include <fmt/format.h>
#include <sys/stat.h>

#include "launcher/job/console.hpp"
#include "launcher/job/protocol.hpp"

namespace roundel::launcher {

StateFolder::StateFolder(const Options& options, const std::string& fallback)
    : is_own_(options.recovery.state_folder.empty()) {
  std::error_code failure;
  path_ = std::filesystem::absolute(is_own_ ? fallback : options.recovery.state_folder, failure);
  // Commits are pickles, so nobody else may put one there.
  if (is_own_ && mkdir(path_.c_str(), S_IRWXU) != 0) failure = {errno, std::generic_category()};
  if (!is_own_) create_directories(path_, failure);
  if (!failure && access(path_.c_str(), W_OK) != 0) failure = {errno, std::generic_category()};
  if (failure) {
    throw BadInput(fmt::format("cannot keep the job's state in {}: {}. --state-dir names a folder",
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
  std::error_code unreadable;
  for (const auto& entry : std::filesystem::directory_iterator(path_, unreadable)) {
    if (entry.path().extension() == ".zip") commits_.insert(entry.path().filename());
  }
  return commits_.size() > known;
}

StateFolder::~StateFolder() {
  probe_.reset();
  if (!is_own_) return;
  std::error_code ignored;
  if (has_finished_ || is_empty(path_, ignored)) {
    remove_all(path_, ignored);
  } else {
    say("to resume from the last commit, add: --state-dir " +
        join_shell_words(Words{path_.native()}));
  }
}

}  // namespace roundel::launcher
