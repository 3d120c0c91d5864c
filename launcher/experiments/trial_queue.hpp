// The launcher's side of a running sweep. worker.hpp has the messages between the two sides.
#pragma once

#include <deque>
#include <list>
#include <set>

#include "launcher/experiments/logs.hpp"
#include "launcher/experiments/sweep_state.hpp"
#include "launcher/job/job.hpp"

namespace roundel::launcher {

/// "sweep-" and a hash of the command. It names the sweep's folder by default, and the folder above
/// its trials' checkpoints.
std::string sweep_name(const Words& command);

/// The command that a worker runs for a trial.
Words command_of(const TrialRecord& entry, Options::LauncherChoice choice);

/// Hands a sweep's trials to its workers, and stores their logs and results. It borrows its
/// arguments. If a file cannot be read or written it starts no more trials, but lets those that are
/// running end.
class TrialQueue final : public JobHook {
 public:
  /// Queues the trials that have no result, and fills in the result of each as it ends. Throws
  /// LaunchError.
  TrialQueue(const Options& options, bool is_local, std::size_t workers, SweepState& state,
             std::vector<TrialRecord>& entries);

  [[nodiscard]] const ConnectInfo& connect_info() const { return listener_.connect_info(); }

  Time watch(Poll& poll) override;
  Words update() override;
  [[nodiscard]] bool have_hosts_changed() const override { return false; }
  /// A connection and a log for each worker.
  [[nodiscard]] std::size_t descriptors_needed() const override {
    return Listener::room_for(most_workers_) + most_workers_;
  }

 private:
  /// One run of a trial, while it lasts.
  struct Attempt {
    TrialRecord* entry = nullptr;
    Descriptor log{};
    Time begun{};
    /// Why the run gives no result, whatever its exit status. Empty if it gives one.
    std::string why_unfinished{};
    StartNotices notices{};
  };

  /// The queue's connection to one worker, and the trial that the worker is running.
  struct WorkerHandle {
    Connection connection;
    std::string host;
    Attempt attempt{};

    [[nodiscard]] bool is_idle() const { return attempt.entry == nullptr; }
  };

  void start_next(WorkerHandle& worker);
  bool accepts_sources(TrialRecord& entry, Sources current);
  void start(WorkerHandle& worker, TrialRecord& entry);
  void read_from(WorkerHandle& worker);
  void note_outside_start(TrialRecord& entry, const std::string& path);
  void note_lost_output(Attempt& attempt);
  void end(WorkerHandle& worker, const RankExit& report);
  void record_result(const Attempt& attempt, const std::string& host, Exit exit);
  void stop_starting(std::string_view problem);
  [[nodiscard]] std::string progress() const;

  const Options* options_;
  SweepState* state_;
  Environment environment_;
  std::size_t most_workers_;
  Listener listener_;
  Listener::Admit admit_;
  std::list<WorkerHandle> workers_;
  std::deque<TrialRecord*> waiting_;
  std::size_t total_;
  std::size_t ended_before_ = 0;
  std::size_t ended_here_ = 0;
  std::size_t running_ = 0;
  double seconds_of_ended_ = 0;
  Time next_start_{};
  std::set<std::string> edited_;  // the sources whose change the user has been told of
  Words lines_;
};

}  // namespace roundel::launcher
