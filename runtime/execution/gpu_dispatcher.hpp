// Sends a process set's GPU tensors through NCCL, or stages them through the set's CPU back end.
#pragma once

#include "runtime/execution/cpu_communicator.hpp"
#include "runtime/submission/operation.hpp"

namespace roundel {

class NcclPath;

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
  /// Why a CUDA graph cannot capture an operation now, or nothing. All members get the same answer.
  [[nodiscard]] std::string_view obstacle_to_capture() const;
  /// Runs the operations' GPU tensors. The task ends once their work is enqueued on a stream.
  Task run(Operations operations);
  /// Waits until NCCL's work is done, and every member has destroyed its communicator.
  Task close();
  /// Releases both paths on this rank, without waiting for the other members.
  void drop();

  /// The launch time for this member's ballot, or 0 if it would rather propose one after the vote.
  LaunchOrder::Time propose_with_ballot();
  /// Takes the launch time of the merged ballot, or 0 if nothing is to be launched at it.
  void hear_launch_time(LaunchOrder::Time time);

  [[nodiscard]] bool uses_nccl() const { return nccl_ != nullptr; }
  /// Whether a staged transfer is waiting for the device, which rings no doorbell.
  [[nodiscard]] bool needs_polling() const { return is_staging_; }

 private:
  struct StagedPath;
  using Launched = std::span<const std::shared_ptr<Operation>>;

  Task connect_nccl(std::string& refusal);
  void connect_staged(std::string_view obstacle);
  /// Merges the members' claims. If any member reports a problem, `refusal` describes it.
  Task exchange_claims(Claims& claims, std::string& refusal);
  /// Agrees with the other members on the task's position in the LaunchOrder, unless the ballot has
  /// settled that, and runs the task in its turn. `launched` are its operations, if it has any.
  Task launch_in_order(Task task, Launched launched = {});
  Task run_staged(Operations operations);
  [[nodiscard]] bool prefers_staging() const;
  [[nodiscard]] std::size_t group_rank() const;

  const RankContext* context_;
  int id_;
  const std::vector<int>* ranks_;
  CpuCommunicator* cpu_;
  std::shared_ptr<NcclPath> nccl_;
  std::unique_ptr<StagedPath> staged_;
  bool is_staging_ = false;
  bool has_proposed_ = false;
  LaunchOrder::Time launch_time_ = 0;
};

}  // namespace roundel
