#include "launcher/recovery/restarts.hpp"

#include <fmt/format.h>
#include <sys/stat.h>

#include <algorithm>
#include <filesystem>
#include <set>

#include "common/text.hpp"
#include "launcher/errors.hpp"
#include "launcher/input/options.hpp"
#include "launcher/job/console.hpp"
#include "launcher/job/protocol.hpp"
#include "launcher/recovery/elastic_hosts.hpp"
#include "launcher/runner.hpp"
#include "launcher/system/scratch_file.hpp"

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
  /// The file by which a running job holds the folder. A killed one leaves it behind.
  static constexpr const char* kLock = ".roundel-lock";

  std::filesystem::path path_;
  bool is_own_;
  bool has_finished_ = false;
  std::optional<ScratchFile> probe_;
  Environment variables_;
  std::set<std::string> commits_;
};

StateFolder::StateFolder(const Options& options, const std::string& fallback)
    : is_own_(options.recovery.state_folder.empty()) {
  std::error_code failure;
  path_ = std::filesystem::absolute(is_own_ ? fallback : options.recovery.state_folder, failure);
  if (path_.filename() == ".") path_ = path_.parent_path();
  // Commits are pickles, so nobody else may put one there.
  if (!is_own_) create_directories((path_ / "").parent_path().parent_path(), failure);
  if (!failure && mkdir(path_.c_str(), S_IRWXU) != 0) {
    const std::error_code refusal(errno, std::generic_category());
    if (is_own_ || refusal != std::errc::file_exists) {
      failure = refusal;
    } else if (!is_directory(path_, failure)) {
      failure = make_error_code(std::errc::not_a_directory);
    }
  }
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
  for (const std::filesystem::path& file : files_under(path_)) {
    if (file.extension() == ".zip") commits_.insert(file);
  }
  return commits_.size() > known;
}

StateFolder::~StateFolder() {
  probe_.reset();
  if (!is_own_) return;
  std::error_code ignored;
  const auto is_lock = [](const std::filesystem::path& file) { return file.filename() == kLock; };
  if (has_finished_ || std::ranges::all_of(files_under(path_), is_lock)) {
    remove_all(path_, ignored);
  } else {
    say("to resume from the last commit, add: --state-dir " +
        join_shell_words(Words{path_.native()}));
  }
}

/// A launch that has run this long counts as progress, even if it made no commit.
constexpr std::chrono::minutes kLongRun{5};

/// Where commits go if the user has named no folder.
std::string fallback_folder(const Options& options) {
  if (!options.recovery.state_folder.empty()) return {};
  const Runner runner(options);
  const std::filesystem::path scratch = runner.scratch_path();
  // Other hosts are likelier to share the current folder than the temporary one.
  return runner.stays_on_this_host() ? scratch.native() : "." + scratch.filename().native();
}

/// The loop that launches a job again for as long as RestartPolicy says so.
class Restarts {
 public:
  explicit Restarts(Options options) : options_(std::move(options)), policy_(options_.recovery) {
    std::string& folder = options_.recovery.state_folder;
    if (folder.empty()) folder = value_of(current_environment(), StateFolder::kVariable);
    if (!options_.is_elastic()) return;
    options_.variables["HOROVOD_ELASTIC"] = "1";
    elastic_hosts_.emplace(options_);
  }

  Outcome run() && {
    const bool may_restart = options_.may_restart();
    if (!options_.dry_run && (may_restart || !options_.recovery.state_folder.empty())) {
      state_.emplace(options_, fallback_folder(options_));
      options_.variables.insert(state_->variables().begin(), state_->variables().end());
    }
    for (;; options_.is_restart = true) {
      if (const int signal = elastic_hosts_ ? elastic_hosts_->wait_for_hosts() : 0; signal != 0) {
        say("the wait for hosts was ended by " + signal_name(signal));
        return {.status = 128 + signal, .failure = {}, .hellos = {}, .stopped_by = signal};
      }
      if (elastic_hosts_) options_ = with_hosts(options_, elastic_hosts_->in_use());
      if (may_restart)
        options_.variables["ROUNDEL_RESTART_COUNT"] = std::to_string(policy_.restarts());
      if (options_.is_restart) announce();
      const Time begun = now();
      Outcome outcome = Runner(options_).run(elastic_hosts_ ? &*elastic_hosts_ : nullptr);
      // After a warning signal, ranks that exit with 0 may have saved without finishing.
      if (state_ && outcome.status == 0 && !outcome.has_had_signal) state_->note_finished();
      if (options_.dry_run || !may_restart || !should_restart(outcome, now() - begun))
        return outcome;
      if (!elastic_hosts_) options_ = with_hosts(options_, outcome.shares);
    }
  }

 private:
  bool should_restart(const Outcome& outcome, Time::duration run_time) {
    if (!outcome.has_started) {
      const bool is_users_mistake = outcome.lacks_shared_folder && !has_ever_started_;
      return elastic_hosts_ && !outcome.is_cancelled && !is_users_mistake &&
             elastic_hosts_->drop_unreachable_hosts(options_);
    }
    has_ever_started_ = true;
    const bool has_made_progress = (state_ && state_->has_new_commit()) || run_time > kLongRun;
    const std::optional<ElasticState> elastic =
        elastic_hosts_ ? std::optional(elastic_hosts_->state(has_made_progress)) : std::nullopt;
    const Decision decision = policy_.decide(outcome, elastic ? &*elastic : nullptr, now());
    for (const std::string& note : decision.notes) say(note);
    return decision.restarts;
  }

  void announce() const {
    say(fmt::format("{}: {} on {}",
                    has_ever_started_ ? fmt::format("restart {}", policy_.restarts()) : "starting",
                    counted(options_.ranks.value_or(0), "rank"),
                    counted(options_.hosts.size(), "host")));
  }

  Options options_;
  RestartPolicy policy_;
  std::optional<ElasticHosts> elastic_hosts_;
  std::optional<StateFolder> state_;
  bool has_ever_started_ = false;
};

}  // namespace

Outcome run_with_restarts(Options options) { return Restarts(std::move(options)).run(); }

}  // namespace roundel::launcher
