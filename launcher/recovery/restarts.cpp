#include "launcher/recovery/restarts.hpp"

#include <fmt/format.h>

#include <filesystem>

#include "common/text.hpp"
#include "launcher/job/console.hpp"
#include "launcher/recovery/elastic_hosts.hpp"
#include "launcher/recovery/state_folder.hpp"
#include "launcher/runner.hpp"

namespace roundel::launcher {
namespace {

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
