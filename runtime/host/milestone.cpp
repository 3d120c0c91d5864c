#include "runtime/host/milestone.hpp"

#include <unistd.h>

#include <cstddef>

namespace roundel {

SupervisorAddress::SupervisorAddress(std::string_view name) {
  address.sun_family = AF_UNIX;
  const std::size_t length = name.copy(address.sun_path + 1, sizeof address.sun_path - 1);
  size = static_cast<socklen_t>(offsetof(sockaddr_un, sun_path) + 1 + length);
}

void SupervisorLine::tell(Milestone milestone) const {
  const int sender = name_.empty() ? -1 : socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0);
  if (sender < 0) return;
  const SupervisorAddress supervisor(name_);
  sendto(sender, &milestone, 1, MSG_DONTWAIT | MSG_NOSIGNAL, supervisor.get(), supervisor.size);
  close(sender);
}

}  // namespace roundel
