// One process set's way for GPU tensors: through NCCL, or staged through the set's CPU back end.
#pragma once

#include "runtime/execution/cpu_communicator.hpp"
#include "runtime/submission/operation.hpp"

namespace roundel {

/// Every member makes the same calls, between rounds. It needs the engine's progress lock.
class GpuDispatcher {
 public:
  using Operations = std::vector<std::shared_ptr<Operation>>;

  /// `ranks` are sorted. They and `link` must outlive this.
  GpuDispatcher(const RankContext& context, int process_set, const std::vector<int>& ranks,
                CpuCommunicator& cpu);
  GpuDispatcher(const GpuDispatcher&) = delete;
  GpuDispatcher& operator=(const GpuDispatcher&) = delete;
  ~GpuDispatcher();

  /// Chooses the way, unless it has been. If there is none, `refusal` says why, alike on every
  /// member, and it can be tried again.
  Task connect(std::string& refusal);
  /// After shape_result(). If any member has no room, `refusal` says so, alike on all.
  Task allocate_result(Operation& operation, std::string& refusal);
  /// Ends once the work on the operations' GPU tensors is on a stream.
  Task run(Operations operations);
  /// Ends once NCCL's work is done, and every member has given its communicator up.
  Task close();
  /// Lets go of everything, on this rank alone.
  void drop();

  [[nodiscard]] bool uses_nccl() const { return nccl_ != nullptr; }
  /// Whether it is waiting for the device, which rings no doorbell.
  [[nodiscard]] bool needs_polling() const { return is_staging_; }

 private:
  struct NcclPath;
  struct StagedPath;

  Task connect_nccl(std::string& refusal);
  void connect_staged(std::string_view obstacle);
  /// Merges the members' claims, and puts their problems, if any, in words.
  Task compare_notes(Claims& claims, std::string& refusal);
  Task launch_in_order(Task task);
  [[nodiscard]] std::size_t group_rank() const;

  const RankContext* context_;
  int id_;
  const std::vector<int>* ranks_;
  CpuCommunicator* cpu_;
  std::shared_ptr<NcclPath> nccl_;
  std::unique_ptr<StagedPath> staged_;
  bool is_staging_ = false;
};

}  // namespace roundel
