// The state that all the process sets of one rank share, and the collective set-up that builds it.
#pragma once

#include "common/milestone.hpp"
#include "ops/buffer_pool.hpp"
#include "ops/shm/liveness_table.hpp"
#include "ops/shm/ring_table.hpp"
#include "ops/task.hpp"
#include "ops/transport.hpp"
#include "runtime/base/claims.hpp"
#include "runtime/base/log.hpp"
#include "runtime/base/placement.hpp"
#include "runtime/base/set_ids.hpp"
#include "runtime/gpu/gpu_context.hpp"
#include "runtime/startup/findings.hpp"
#include "runtime/trace/tracer.hpp"

namespace roundel {

/// A rank's transport, settings, placement, log, GPU and tracer. `transport` is guarded by the
/// engine's progress lock, and `gpu`, `tracer` and `buffers` have their own threading rules. The
/// rest is fixed after construction.
struct RankContext {
  /// Compares the settings with the other ranks, and sets up shared memory with those on this host.
  /// It is collective and blocking. Throws UsageError on every rank if any has a bad setting. Rank
  /// 0 warns once of each kind of finding that any rank has.
  RankContext(std::unique_ptr<Transport> connection, const Environment& environment,
              ApiLoader load_api, const Findings& findings);

  [[nodiscard]] std::vector<int> all_ranks() const;
  /// The host id of each of `ranks`: a number that is equal for the ranks of one host.
  [[nodiscard]] std::vector<int> hosts_of(const std::vector<int>& ranks) const;
  /// The local rank of a rank on this host, which is also its index in the liveness table. Nothing
  /// for a rank on another host.
  [[nodiscard]] std::optional<std::size_t> local_rank_of(int rank) const;
  /// Those of `ranks`, which are sorted, that run on this host.
  [[nodiscard]] std::vector<int> on_this_host(const std::vector<int>& ranks) const;
  /// Maps one shared-memory segment on each host, for those of `ranks` that run there. It is
  /// collective among `ranks`. If any host fails, `segment` is null on all, and the first rank logs
  /// why.
  Task share_segment(int process_set, const std::vector<int>& ranks, std::size_t size,
                     std::shared_ptr<shm::Segment>& segment, std::size_t sparse = 0) const;

  std::unique_ptr<Transport> transport;  // null after shutdown
  Settings settings;
  Placement placement;
  Log log;
  SupervisorClient supervisor;
  std::unique_ptr<GpuContext> gpu;
  std::unique_ptr<trace::Tracer> tracer;
  std::shared_ptr<BufferPool> buffers = std::make_shared<BufferPool>();
  std::vector<int> local_ranks;  // the global ranks on this host, sorted
  /// These two share a segment, and are absent where shared memory is off or unavailable.
  std::optional<shm::LivenessTable> liveness_table;
  std::optional<shm::RingTable> rings;
  /// Whether messages may advise join(), which a program for torch.distributed does not have.
  std::atomic<bool> has_join{true};
};

/// What one rank tells the others about its settings: its errors, and the values that must agree.
Claims claims_about(const Settings& settings, int rank);
/// Throws UsageError if the ranks' merged claims show a bad value or a disagreement.
void check_settings(const Claims& merged);

}  // namespace roundel
