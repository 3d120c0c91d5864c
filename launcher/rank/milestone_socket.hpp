// The supervisor's end of the socket on which its rank reports milestones.
#pragma once

#include <map>

#include "common/milestone.hpp"
#include "launcher/job/protocol.hpp"

namespace roundel::launcher {

/// Receives a rank's milestones, and tracks from them whether the rank is busy with work, such as
/// saving a checkpoint, that should delay its being killed.
class MilestoneSocket {
 public:
  MilestoneSocket();

  [[nodiscard]] int descriptor() const { return socket_.get(); }
  /// The value of kSupervisorVariable.
  [[nodiscard]] std::string address() const { return name_ + "/" + secret_; }

  /// Takes the next milestone that is for the launcher, with its text, if one has arrived.
  std::optional<std::string> next();
  void raise(Flag flag);

  /// Whether the rank has reported the error that is ending it.
  [[nodiscard]] bool is_failing() const { return is_failing_; }
  /// Asks the rank about its threads. Returns the work that it last reported, in words, or nothing.
  std::string ask_for_work();

 private:
  /// Returns whether the launcher needs the milestone too.
  bool note(Milestone milestone, std::string_view text, const SupervisorAddress& sender);

  std::string name_ = "roundel-" + random_token();
  std::string secret_ = random_token() + random_token() + random_token();
  Descriptor socket_;
  std::map<Flag, Descriptor> flags_;
  std::optional<SupervisorAddress> listener_;
  std::optional<std::string> answer_;
  bool is_failing_ = false;
  bool is_unwinding_ = false;  // a call of Roundel's has raised, and the program has not yet ended
};

}  // namespace roundel::launcher
