#include "common/milestone.hpp"

#include <fmt/format.h>
#include <unistd.h>

#include <cstddef>

#include "common/text.hpp"

namespace roundel {

std::string describe_cut(std::string_view work, std::size_t grace_seconds) {
  return fmt::format(
      "the grace period of {} s is over, which cuts short {}. To allow more time, raise "
      "ROUNDEL_GRACE_SECONDS",
      grace_seconds, work);
}

SupervisorAddress::SupervisorAddress(std::string_view name) {
  address.sun_family = AF_UNIX;
  const std::size_t length = name.copy(address.sun_path + 1, sizeof address.sun_path - 1);
  size = static_cast<socklen_t>(offsetof(sockaddr_un, sun_path) + 1 + length);
}

SupervisorClient::SupervisorClient(const Environment& environment) {
  const std::vector<std::string_view> parts =
      split(value_of(environment, kSupervisorVariable), '/');
  if (parts.size() != 2) return;
  name_ = parts[0];
  secret_ = parts[1];
}

int SupervisorClient::connect_to(std::string_view name) const {
  const int opened = name_.empty() ? -1 : socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0);
  if (opened < 0) return -1;
  const SupervisorAddress address(name);
  if (connect(opened, address.get(), address.size) == 0) return opened;
  close(opened);
  return -1;
}

void SupervisorClient::send_on(int socket, Milestone milestone, std::string_view text) const {
  std::string message = secret_ + static_cast<char>(milestone);
  message += text.substr(0, kLongestMilestone - message.size());
  send(socket, message.data(), message.size(), MSG_DONTWAIT | MSG_NOSIGNAL);
}

void SupervisorClient::report(Milestone milestone, std::string_view text) const {
  const int sender = connect_to(name_);
  if (sender < 0) return;
  send_on(sender, milestone, text);
  close(sender);
}

int SupervisorClient::listen_for_questions() const {
  // A connected socket takes datagrams from its peer alone.
  const int listener = connect_to(name_);
  if (listener < 0) return -1;
  // For an address with only a family, the kernel chooses a name.
  const SupervisorAddress any("");
  if (bind(listener, any.get(), sizeof(sa_family_t)) == 0) {
    send_on(listener, Milestone::kListening, {});
  }
  return listener;
}

bool SupervisorClient::is_raised(Flag flag) const {
  const int probe = connect_to(name_of(flag, secret_));
  if (probe >= 0) close(probe);
  return probe >= 0;
}

}  // namespace roundel
