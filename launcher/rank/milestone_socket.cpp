#include "launcher/rank/milestone_socket.hpp"

#include <array>

namespace roundel::launcher {
namespace {

Descriptor bind_to(std::string_view name) {
  const SupervisorAddress address(name);
  Descriptor bound(socket(AF_UNIX, SOCK_DGRAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
  checked(bind(bound.get(), address.get(), address.size), "bind");
  return bound;
}

}  // namespace

MilestoneSocket::MilestoneSocket() : socket_(bind_to(name_)) {}

std::optional<std::string> MilestoneSocket::next() {
  for (std::array<char, kLongestMilestone> bytes;;) {
    SupervisorAddress sender("");
    sender.size = sizeof sender.address;
    const ssize_t size = recvfrom(socket_.get(), bytes.data(), bytes.size(), 0,
                                  reinterpret_cast<sockaddr*>(&sender.address), &sender.size);
    if (size < 0) return {};
    std::string_view message(bytes.data(), static_cast<std::size_t>(size));
    if (message.size() <= secret_.size() || !message.starts_with(secret_)) continue;
    message.remove_prefix(secret_.size());
    if (note(static_cast<Milestone>(message[0]), message.substr(1), sender)) {
      return std::string(message);
    }
  }
}

bool MilestoneSocket::note(Milestone milestone, std::string_view text,
                           const SupervisorAddress& sender) {
  switch (milestone) {
    case Milestone::kListening: listener_ = sender; return false;
    case Milestone::kWork: answer_ = text; return false;
    case Milestone::kExiting:
      listener_.reset();
      is_unwinding_ = false;
      return false;
    case Milestone::kFailing:
      is_failing_ = true;
      is_unwinding_ = false;
      return true;
    case Milestone::kInInit:
      raise(Flag::kRankTaken);
      is_unwinding_ = false;
      return true;
    case Milestone::kPeerFailedMidOperation:
    case Milestone::kRestarting: is_unwinding_ = !is_failing_; return true;
    default: return true;
  }
}

void MilestoneSocket::raise(Flag flag) {
  if (!flags_.contains(flag)) flags_[flag] = bind_to(name_of(flag, secret_));
}

std::string MilestoneSocket::ask_for_work() {
  if (listener_ &&
      sendto(socket_.get(), "?", 1, MSG_NOSIGNAL, listener_->get(), listener_->size) < 0 &&
      errno != EAGAIN) {
    listener_.reset();  // the process has ended
  }
  // Python cannot answer while a thread holds the GIL, as one does that pickles a large object.
  const std::string work = listener_ ? answer_.value_or("a call that holds Python's GIL") : "";
  return work.empty() && is_unwinding_ ? "the program's handling of Roundel's error" : work;
}

}  // namespace roundel::launcher
