#include "common/milestone.hpp"

#include <unistd.h>

#include <cstddef>

namespace roundel {

SupervisorAddress::SupervisorAddress(std::string_view name) {
  address.sun_family = AF_UNIX;
  const std::size_t length = name.copy(address.sun_path + 1, sizeof address.sun_path - 1);
  size = static_cast<socklen_t>(offsetof(sockaddr_un, sun_path) + 1 + length);
}

void SupervisorClient::report(Milestone milestone, std::string_view text) const {
  const int sender = name_.empty() ? -1 : socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0);
  if (sender < 0) return;
  const SupervisorAddress supervisor(name_);
  std::string message(1, static_cast<char>(milestone));
  message += text.substr(0, kLongestMilestone - 1);
  sendto(sender, message.data(), message.size(), MSG_DONTWAIT | MSG_NOSIGNAL, supervisor.get(),
         supervisor.size);
  close(sender);
}

bool SupervisorClient::have_hosts_changed() const {
  const int probe = name_.empty() ? -1 : socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0);
  if (probe < 0) return false;
  const SupervisorAddress flag(name_ + std::string(kNewHostsSuffix));
  const bool is_bound = connect(probe, flag.get(), flag.size) == 0;
  close(probe);
  return is_bound;
}

}  // namespace roundel
