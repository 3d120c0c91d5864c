// Sends a process set's GPU tensors through NCCL, or stages them through the set's CPU back end.
#pragma once

#include "runtime/execution/cpu_communicator.hpp"
#include "runtime/submission/operation.hpp"

namespace roundel {

/// Chooses the path of one process set's GPU tensors, and runs operations on it. Every member must
/// make the same calls, between rounds, and with the engine's progress lock held.
class GpuDispatcher {
 public:
  using Operations = std::vector<std::shared_ptr<Operation>>;

  /// `ranks` are sorted. They and `cpu` must outlive this object.
  GpuDispatcher(const RankContext& context, int process_set, const std::vector<int>& ranks,
                CpuCommunicator& cpu);
  GpuDispatcher(const GpuDispatcher&) = delete;
  GpuDispatcher& operator=(const GpuDispatcher&) = delete;
  ~GpuDispatcher();

  /// Chooses NCCL or staging, unless that is done already. If neither can be used, every member
  /// gets the same reason in `refusal`, and a later call tries again.
  Task connect(std::string& refusal);
  /// Allocates a result on the GPU, after shape_result(), unless the operation has outputs. If any
  /// member has no room, every member gets the same message in `refusal`.
  Task allocate_result(Operation& operation, std::string& refusal);
  /// Runs the operations' GPU tensors. The task ends once their work is enqueued on a stream.
  Task run(Operations operations);
  /// Waits until NCCL's work is done, and every member has destroyed its communicator.
  Task close();
  /// Releases both paths on this rank, without waiting for the other members.
  void drop();

  [[nodiscard]] bool uses_nccl() const { return nccl_ != nullptr; }
  /// Whether a staged transfer is waiting for the device, which rings no doorbell.
  [[nodiscard]] bool needs_polling() const { return is_staging_; }

 private:
  struct NcclPath;
  struct StagedPath;

  Task connect_nccl(std::string& refusal);
  void connect_staged(std::string_view obstacle);
  /// Merges the members' claims. If any member reports a problem, `refusal` describes it.
  Task exchange_claims(Claims& claims, std::string& refusal);
  /// Agrees on the task's position in the LaunchOrder, and waits for the launch thread to run it.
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
