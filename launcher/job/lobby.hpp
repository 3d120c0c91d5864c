// Where supervisors call in, until all have.
#pragma once

#include <list>

#include "launcher/job/protocol.hpp"

namespace roundel::launcher {

/// Anyone may connect, but only the secret gets past it.
class Lobby {
 public:
  using Admit = std::function<void(Connection, const Hello&)>;

  /// For a job on this host alone it listens on loopback only.
  Lobby(const Options& options, bool is_local);

  [[nodiscard]] const Invitation& invitation() const { return invitation_; }
  /// `admit` must outlive the round.
  void watch(Poll& poll, const Admit& admit);

 private:
  struct Caller {
    Connection connection;
    bool knows_secret = false;
  };

  void accept_callers();
  void hear(Caller& caller, const Admit& admit) const;

  Descriptor listener_;
  Invitation invitation_;
  std::list<Caller> callers_;
};

/// The supervisor's side. Throws LaunchError if no address answers.
Connection call_launcher(const Invitation& invitation);

}  // namespace roundel::launcher
