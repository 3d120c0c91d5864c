// What one rank has to work with, whichever process set it is serving.
#pragma once

#include "common/milestone.hpp"
#include "ops/buffer_pool.hpp"
#include "ops/shm/liveness_table.hpp"
#include "ops/task.hpp"
#include "ops/transport.hpp"
#include "runtime/base/claims.hpp"
#include "runtime/base/log.hpp"
#include "runtime/base/placement.hpp"
#include "runtime/base/set_ids.hpp"
#include "runtime/gpu/gpu.hpp"
#include "runtime/startup/findings.hpp"
#include "runtime/trace/tracer.hpp"

namespace roundel {

/// `transport` is guarded by the engine's progress lock, and `gpu`, `tracer` and `buffers` have
/// their own rules. The rest is fixed after construction.
struct RankContext {
  /// Collective and blocking: checks the settings with the other ranks, and meets those on this
  /// host. Throws UsageError, on every rank, for a bad setting on any. Rank 0 warns of
  /// each kind of finding that any rank has.
  RankContext(std::unique_ptr<Transport> connection, const Environment& environment,
              ApiLoader load_api, const Findings& findings);

  [[nodiscard]] std::vector<int> all_ranks() const;
  /// For each, a number that is equal for ranks on one host.
  [[nodiscard]] std::vector<int> hosts_of(const std::vector<int>& ranks) const;
  /// Where a rank of this host is on the board; nothing for a rank of another host.
  [[nodiscard]] std::optional<std::size_t> local_rank_of(int rank) const;
  /// Those of `ranks`, which are sorted, that run on this host.
  [[nodiscard]] std::vector<int> on_this_host(const std::vector<int>& ranks) const;
  /// Collective among `ranks`: gives those on each host one segment. If any host cannot have one,
  /// `segment` is null on all, and the first rank logs why.
  Task share_segment(int process_set, const std::vector<int>& ranks, std::size_t size,
                     std::shared_ptr<shm::Segment>& segment) const;

  std::unique_ptr<Transport> transport;  // null after shutdown
  Settings settings;
  Placement placement;
  Log log;
  SupervisorLine supervisor;
  std::unique_ptr<Gpu> gpu;
  std::unique_ptr<trace::Tracer> tracer;
  std::shared_ptr<BufferPool> buffers = std::make_shared<BufferPool>();
  std::vector<int> local_ranks;
  std::optional<shm::LivenessTable>
      liveness_table;  // absent where shared memory is off or cannot be had
};

/// What one rank tells the others about its settings, good or bad.
Claims claims_about(const Settings& settings, int rank);
/// Throws UsageError if the ranks' merged claims show a bad value or a disagreement.
void check_settings(const Claims& merged);

}  // namespace roundel
