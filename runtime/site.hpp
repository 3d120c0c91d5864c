// What one rank has to work with, whichever process set it is serving.
#pragma once

#include "ops/buffer_pool.hpp"
#include "ops/shm/board.hpp"
#include "ops/transport.hpp"
#include "runtime/gpu/gpu.hpp"
#include "runtime/host/milestone.hpp"
#include "runtime/log.hpp"
#include "runtime/placement.hpp"
#include "runtime/startup/findings.hpp"
#include "runtime/trace/tracer.hpp"

namespace roundel {

/// `transport` is guarded by the engine's progress lock, and `gpu`, `tracer` and `buffers` have
/// their own rules. The rest is fixed after construction.
struct Site {
  /// Collective and blocking: checks the settings with the other ranks, and meets those on this
  /// host. Throws UsageError, on every rank, for a bad setting on any. Rank 0 warns of
  /// each kind of finding that any rank has.
  Site(std::unique_ptr<Transport> connection, const Environment& environment, ApiLoader load_api,
       const Findings& findings);

  [[nodiscard]] std::vector<int> all_ranks() const;
  /// For each, a number that is equal for ranks on one host.
  [[nodiscard]] std::vector<int> hosts_of(const std::vector<int>& ranks) const;
  /// Where a rank of this host is on the board; nothing for a rank of another host.
  [[nodiscard]] std::optional<std::size_t> local_rank_of(int rank) const;

  std::unique_ptr<Transport> transport;  // null after shutdown
  Settings settings;
  Placement placement;
  Log log;
  SupervisorLine supervisor;
  std::unique_ptr<Gpu> gpu;
  std::unique_ptr<trace::Tracer> tracer;
  std::shared_ptr<BufferPool> buffers = std::make_shared<BufferPool>();
  std::vector<int> local_ranks;
  std::optional<shm::Board> board;  // absent where shared memory is off or cannot be had
};

}  // namespace roundel
