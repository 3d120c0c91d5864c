// Runs --host-discovery-script about once a second, without blocking.
#pragma once

#include "launcher/input/hosts.hpp"
#include "launcher/system/process.hpp"

namespace roundel::launcher {

class Discovery {
 public:
  /// The first run blocks, and its failure throws.
  Discovery(std::string script, Environment environment);

  /// From the last run that succeeded. There may be none.
  [[nodiscard]] const Hosts& hosts() const { return hosts_; }

  /// Returns when to call advance() at the latest.
  Time watch(Poll& poll);
  /// Returns what has gone wrong with a run, unless the last had the same problem.
  std::string advance();

 private:
  void read(const Captured& answer);

  Words command_;
  Environment environment_;
  Hosts hosts_;
  std::optional<Capture> running_;
  Time next_run_;
  std::string last_problem_;
};

}  // namespace roundel::launcher
