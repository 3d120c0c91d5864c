// From the options to a plan, and from that to one launch.
#pragma once

#include "launcher/job/job.hpp"
#include "launcher/plan/command.hpp"
#include "launcher/system/hardware.hpp"

namespace roundel::launcher {

/// Any call may throw BadInput or LaunchError.
class Runner {
 public:
  explicit Runner(Options options);

  /// It may start a short job, which asks the hosts for their GPUs.
  Layout layout();
  Outcome run(Lookout* lookout = nullptr);
  /// Starts the supervisors and nothing else.
  Outcome try_hosts();

  /// A login or launch node says nothing of the hosts that compute, so it may start a short job.
  [[nodiscard]] std::vector<Shape> survey(const Shares& hosts) const;
  [[nodiscard]] bool stays_on_this_host() const;
  /// A new name in the temporary folder.
  [[nodiscard]] std::string scratch_path() const;

 private:
  void use(Driver driver);
  void unify_own_names();
  void say_notes() const;
  void check_gpus() const;
  void count_gpus();
  [[nodiscard]] bool has_program(std::string_view name) const;
  [[nodiscard]] bool is_local(const Shares& shares) const;
  [[nodiscard]] Outcome call_on(const Shares& hosts) const;
  [[nodiscard]] Command plan(const Options& options, const Shares& shares, const char* subcommand,
                             const std::string& file) const;
  [[nodiscard]] Outcome launch(const Options& options, const Shares& shares, const char* subcommand,
                               Lookout* lookout) const;

  Options options_;
  Environment environment_;
  ThisHost this_host_;
  Allocation allocation_;
  Driver driver_;
};

}  // namespace roundel::launcher
