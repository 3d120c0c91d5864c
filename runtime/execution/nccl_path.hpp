// Runs one process set's GPU operations through NCCL.
#pragma once

#include <unordered_set>

#include "ops/nccl/nccl_backend.hpp"
#include "runtime/startup/rank_context.hpp"

namespace roundel {

/// A process set's NCCL communicator, and the tasks that use it. The Launcher runs those tasks, and
/// each keeps this object alive. The other methods need the engine's progress lock.
class NcclPath {
 public:
  using Operations = std::vector<std::shared_ptr<Operation>>;

  /// `ranks` are the set's members, sorted.
  NcclPath(const RankContext& context, const std::vector<int>& ranks,
           const gpu::nccl::UniqueId& id);
  NcclPath(const NcclPath&) = delete;
  NcclPath& operator=(const NcclPath&) = delete;
  ~NcclPath();

  /// Opens the communicator, and registers the fusion buffer with it if that can be done.
  static Task open(std::shared_ptr<NcclPath> path);
  static Task deregister(std::shared_ptr<NcclPath> path);
  static Task launch(std::shared_ptr<NcclPath> path, Operations operations);
  /// Waits for the work in flight. NCCL would also wait until every graph that has captured the
  /// communicator is destroyed, so with `is_in_a_graph` that is left to the end of the process.
  static Task close(std::shared_ptr<NcclPath> path, bool is_in_a_graph);

  [[nodiscard]] bool is_registered() const { return is_registered_; }
  /// Whether launch() may block on a peer or on the device. It also records these operations as
  /// launched, so that the same launch does not count as blocking next time.
  bool may_block(std::span<const std::shared_ptr<Operation>> operations);
  /// Whether it has launched into a CUDA graph, and whether any of those can still be replayed.
  [[nodiscard]] bool has_captured() const { return captured_launches_ != 0; }
  [[nodiscard]] bool is_in_a_graph() const;

 private:
  class Route;

  NcclContext* shared_;
  std::vector<int> ranks_;
  int rank_;
  std::size_t fusion_threshold_;
  gpu::HalfSums half_sums_;
  std::shared_ptr<gpu::Communicator> communicator_;
  std::unique_ptr<Route> eager_;  // for what is not captured
  bool is_registered_ = false;
  std::unordered_set<std::size_t> known_launches_;  // hashes
  std::size_t captured_launches_ = 0;
  std::vector<std::weak_ptr<void>> graphs_;
};

}  // namespace roundel
