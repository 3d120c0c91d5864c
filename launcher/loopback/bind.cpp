// A library that is preloaded into the mpirun of a job on one host, to keep it on loopback.
//
// The mpiruns of Open MPI and MPICH listen on every interface for their daemons on other hosts,
// even if there are none, and no option of theirs prevents it.
#include <netinet/in.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cstring>

/// Takes the place of the C library's bind(), and turns the wildcard address into loopback.
// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name): glibc's names are reserved
extern "C" int bind(int socket, const sockaddr* address, socklen_t size) noexcept {
  sockaddr_in four{};
  sockaddr_in6 six{};
  const void* chosen = address;
  if (size >= sizeof four && address->sa_family == AF_INET) {
    size = sizeof four;
    std::memcpy(&four, address, size);
    if (four.sin_addr.s_addr == INADDR_ANY) four.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
    chosen = &four;
  } else if (size >= sizeof six && address->sa_family == AF_INET6) {
    size = sizeof six;
    std::memcpy(&six, address, size);
    if (IN6_IS_ADDR_UNSPECIFIED(&six.sin6_addr)) six.sin6_addr = in6addr_loopback;
    chosen = &six;
  }
  return static_cast<int>(syscall(SYS_bind, socket, chosen, size));
}
