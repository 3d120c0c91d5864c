// How the ranks of a job on one host find each other without MPI.
//
// Each listens on an abstract Unix socket whose name follows from the job's, connects to the lower
// ranks and accepts the higher ones. Such a socket has no file to leave behind. It has no
// permissions either, so both ends ask the kernel for the other's user before they exchange a byte.
#pragma once

#include <unistd.h>

#include <functional>
#include <map>
#include <memory>
#include <string>
#include <utility>
#include <vector>

namespace roundel::net {

/// Owns the descriptor of a socket, and closes it.
class Socket {
 public:
  explicit Socket(int descriptor) : descriptor_(descriptor) {}
  Socket(Socket&& other) noexcept : descriptor_(std::exchange(other.descriptor_, -1)) {}
  Socket& operator=(Socket&&) = delete;
  ~Socket() {
    if (descriptor_ >= 0) close(descriptor_);
  }

  [[nodiscard]] int get() const { return descriptor_; }

 private:
  int descriptor_;
};

/// A connection to each member of a job, by its rank there. A member's own is null.
using Connections = std::vector<std::shared_ptr<const Socket>>;

/// One process's side of the rendezvous of each init(). One thread at a time.
class SocketRendezvous {
 public:
  /// `job` is the same for the processes of one launch, and differs from any other's on the host.
  SocketRendezvous(std::string job, int world_rank)
      : job_(std::move(job)), world_rank_(world_rank) {}

  /// Connects to the other `members`, which are world ranks and include this one. It is collective
  /// among them, and calls `check_interrupt` while it waits. Throws CollectiveError.
  Connections meet(const std::vector<int>& members, const std::function<void()>& check_interrupt);

 private:
  std::string job_;
  int world_rank_;
  /// The latest connection to each world rank. It stays open past shutdown(), so that its end shows
  /// that the process has exited.
  std::map<int, std::shared_ptr<const Socket>> latest_;
};

}  // namespace roundel::net
