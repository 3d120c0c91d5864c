// Turns the options into a plan, and the plan into one launch.
#pragma once

#include "launcher/job/job.hpp"
#include "launcher/plan/command.hpp"
#include "launcher/system/hardware.hpp"

namespace roundel::launcher {

/// Reads the allocation, chooses the MPI launcher, lays out the ranks and runs them once. Any call
/// may throw BadInput or LaunchError.
class Runner {
 public:
  explicit Runner(Options options);

  /// Decides how many ranks go on which host. That may take a survey().
  Layout layout();
  Outcome run(JobHook* hook = nullptr);
  /// Starts the supervisors and nothing else.
  Outcome try_hosts();

  /// Finds the hardware of each host. A login or launch node says nothing of the compute nodes, so
  /// this may start a short job that asks them.
  [[nodiscard]] std::vector<Hardware> survey(const HostShares& hosts) const;
  [[nodiscard]] bool stays_on_this_host() const;
  /// A new name in the temporary folder.
  [[nodiscard]] std::string scratch_path() const;

 private:
  void use(MpiLauncher mpi_launcher);
  void unify_own_names();
  void keep_first_hosts();
  [[nodiscard]] bool knows_only_this_host() const;
  void say_notes() const;
  void check_gpus() const;
  void count_gpus();
  [[nodiscard]] bool has_program(std::string_view name) const;
  [[nodiscard]] bool is_local(const HostShares& shares) const;
  [[nodiscard]] bool needs_no_network(const Options& options, const HostShares& shares) const;
  [[nodiscard]] Outcome run_survey(const HostShares& hosts) const;
  [[nodiscard]] Command plan(const Options& options, const HostShares& shares,
                             const char* subcommand, const std::string& file) const;
  [[nodiscard]] Outcome launch(const Options& options, const HostShares& shares,
                               const char* subcommand, JobHook* hook) const;

  Options options_;
  Environment environment_;
  ThisHost this_host_;
  Allocation allocation_;
  MpiLauncher mpi_launcher_;
};

}  // namespace roundel::launcher
