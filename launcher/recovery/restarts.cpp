#include "launcher/recovery/restarts.hpp"

#include <fmt/format.h>

#include "common/text.hpp"
#include "launcher/job/console.hpp"
#include "launcher/recovery/fleet.hpp"
#include "launcher/recovery/state_folder.hpp"
#include "launcher/runner.hpp"

namespace roundel::launcher {
namespace {

/// A job that has run this long has got somewhere, even if it makes no commits.
constexpr std::chrono::minutes kLongLife{5};

std::string fallback_folder(const Options& options) {
  if (!options.recovery.state_folder.empty()) return {};
  const Runner runner(options);
  const std::filesystem::path scratch = runner.scratch_path();
  // Other hosts are likelier to share the current folder than the temporary one.
  return runner.stays_on_this_host() ? scratch.native() : "." + scratch.filename().native();
}

class Restarts {
 public:
  explicit Restarts(Options options) : options_(std::move(options)), policy_(options_.recovery) {
    std::string& folder = options_.recovery.state_folder;
    if (folder.empty()) folder = value_of(current_environment(), StateFolder::kVariable);
    if (!options_.is_elastic()) return;
    options_.variables["HOROVOD_ELASTIC"] = "1";
    fleet_.emplace(options_);
  }

  Outcome run() && {
    const bool may_restart = options_.may_restart();
    if (!options_.dry_run && (may_restart || !options_.recovery.state_folder.empty())) {
      state_.emplace(options_, fallback_folder(options_));
      options_.variables.insert(state_->variables().begin(), state_->variables().end());
    }
    for (;; options_.is_restart = true) {
      if (const int signal = fleet_ ? fleet_->gather() : 0; signal != 0) {
        say("the wait for hosts was ended by " + signal_name(signal));
        return {.status = 128 + signal, .failure = {}, .hellos = {}, .stopped_by = signal};
      }
      if (fleet_) options_ = pinned_to(options_, fleet_->in_use());
      if (may_restart)
        options_.variables["ROUNDEL_RESTART_COUNT"] = std::to_string(policy_.restarts());
      if (options_.is_restart) announce();
      const Time begun = now();
      Outcome outcome = Runner(options_).run(fleet_ ? &*fleet_ : nullptr);
      // After a warning, ranks that exit with 0 may only have saved.
      if (state_ && outcome.status == 0 && !outcome.has_had_signal) state_->note_finished();
      if (options_.dry_run || !may_restart || !is_worth_another(outcome, now() - begun))
        return outcome;
      if (!fleet_) options_ = pinned_to(options_, outcome.shares);
    }
  }

 private:
  bool is_worth_another(const Outcome& outcome, Time::duration life) {
    if (!outcome.has_started) {
      const bool is_users_mistake = outcome.lacks_shared_folder && !has_ever_started_;
      return fleet_ && !outcome.is_cancelled && !is_users_mistake &&
             fleet_->drop_unreachable_hosts(options_);
    }
    has_ever_started_ = true;
    const bool has_got_further = (state_ && state_->has_new_commit()) || life > kLongLife;
    const std::optional<Reserves> reserves =
        fleet_ ? std::optional(fleet_->reserves(has_got_further)) : std::nullopt;
    const Decision decision = policy_.decide(outcome, reserves ? &*reserves : nullptr, now());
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
  std::optional<Fleet> fleet_;
  std::optional<StateFolder> state_;
  bool has_ever_started_ = false;
};

}  // namespace

Outcome run_with_restarts(Options options) { return Restarts(std::move(options)).run(); }

}  // namespace roundel::launcher
