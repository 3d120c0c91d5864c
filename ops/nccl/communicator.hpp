// An NCCL communicator. It is non-blocking where the loaded release does that safely.
#pragma once

#include <map>

#include "ops/nccl/stream.hpp"
#include "ops/task.hpp"

namespace roundel::gpu {

/// Calls ncclGetUniqueId. Throws CollectiveError, with NCCL's text.
nccl::UniqueId make_unique_id(const nccl::Table& table);

/// An ncclComm_t, and the stream that its work is launched on. Except for the constructor and the
/// destructor, only the thread that launches NCCL's work may call it, with the stream's device
/// current. End it with close() or abort(). Failures throw CollectiveError, with NCCL's text.
class Communicator {
 public:
  Communicator(Stream stream, const nccl::UniqueId& id, std::size_t group_size,
               std::size_t group_rank);
  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;

  [[nodiscard]] const Stream& stream() const { return stream_; }
  [[nodiscard]] std::size_t group_size() const { return group_size_; }
  [[nodiscard]] std::size_t group_rank() const { return group_rank_; }
  [[nodiscard]] bool is_open() const { return comm_ != nullptr; }

  /// These two are collective.
  Task open();
  Task close();
  /// Aborts all work in flight, whose buffers then hold garbage. Never throws.
  static void abort(std::span<const std::shared_ptr<Communicator>> all);

  /// Returns the operator that multiplies each term by a scalar and then sums. `scalar` has the
  /// bits of one element of `type`. The operator lasts as long as the communicator.
  nccl::Op premultiplied_sum(nccl::Type type, std::uint64_t scalar);

  /// Calls an NCCL function, with the communicator and the stream after `arguments`.
  template <typename Function, typename... Arguments>
  void issue(Function nccl::Table::*function, Arguments... arguments) {
    check((table_->*function)(arguments..., comm_, stream_.handle()));
  }
  /// Calls `issue_all` between ncclGroupStart and ncclGroupEnd.
  template <typename IssueAll>
  void group(IssueAll issue_all) {
    check(table_->group_start());
    try {
      issue_all();
    } catch (...) {
      table_->group_end();
      throw;
    }
    check(table_->group_end());
  }

  /// Returns an awaitable that waits until NCCL has put the last call on the stream. Await it after
  /// each issue() or group().
  auto finish_call() {
    return until([this] { return !is_in_progress(); });
  }
  /// These two call ncclCommGetAsyncError, and throw any error that it reports.
  bool is_in_progress();
  void check_health() { is_in_progress(); }

 private:
  void check(nccl::Result result) const;

  Stream stream_;
  const nccl::Table* table_;
  nccl::UniqueId id_;
  std::size_t group_size_;
  std::size_t group_rank_;
  nccl::Comm comm_ = nullptr;
  std::map<std::pair<nccl::Type, std::uint64_t>, nccl::Op> premultiplied_sums_;
};

}  // namespace roundel::gpu
