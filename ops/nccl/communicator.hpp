// An NCCL communicator.
#pragma once

#include <atomic>

#include "ops/nccl/stream.hpp"
#include "ops/task.hpp"

namespace roundel::gpu {

/// Calls ncclGetUniqueId. Throws CollectiveError, with NCCL's text.
nccl::UniqueId make_unique_id(const nccl::Table& table);

/// An ncclComm_t. One thread at a time may call it, with its device current, though abort() may
/// interrupt a call. End it with close() or abort(). Failures throw CollectiveError, with NCCL's
/// text.
///
/// It is blocking, unless NCCL_COMM_BLOCKING=0 overrides that. From NCCL 2.23 on a non-blocking one
/// starts a thread for every call. Up to 2.25 it is unsafe too: from 2.19 using a second one can
/// crash, and up to 2.23 its thread creates a context on GPU 0.
class Communicator {
 public:
  Communicator(const Device& device, const nccl::UniqueId& id, std::size_t group_size,
               std::size_t group_rank);
  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;

  [[nodiscard]] std::size_t group_size() const { return group_size_; }
  [[nodiscard]] std::size_t group_rank() const { return group_rank_; }
  [[nodiscard]] bool is_open() const { return comm_ != nullptr; }
  /// Whether a call has put its work on the stream when it returns. It needs is_open().
  [[nodiscard]] bool is_blocking() const { return is_blocking_; }

  /// Create and destroy the ncclComm_t. Both are collective.
  Task open();
  Task close();
  /// Aborts all work in flight, whose buffers then hold garbage. Never throws.
  static void abort(std::span<const std::shared_ptr<Communicator>> all);

  /// Registers one buffer, which NCCL then sends from and receives into with no copy. Returns false
  /// if NCCL lacks that or fails. If some member has failed, all must call deregister_buffer().
  /// A symmetric window would allow faster kernels, but making one is collective, so a failure on
  /// one member could not be undone.
  bool register_buffer(std::span<std::byte> buffer);
  void deregister_buffer();

  /// Calls an NCCL function, with the communicator and the stream after `arguments`.
  template <typename Function, typename... Arguments>
  void issue(const Stream& stream, Function nccl::Table::*function, Arguments... arguments) {
    check((table_->*function)(arguments..., handle(), stream.handle()));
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

  /// Returns an awaitable that waits until NCCL has put the last call on the stream. Unless the
  /// communicator is blocking, await it after each issue() or group().
  auto finish_call() {
    return until([this] { return !is_in_progress(); });
  }
  /// These two call ncclCommGetAsyncError, and throw any error that it reports.
  bool is_in_progress();
  void check_health() { is_in_progress(); }

 private:
  void check(nccl::Result result) const;
  /// Throws if the communicator has been aborted.
  [[nodiscard]] nccl::Comm handle() const;

  Device device_;
  const nccl::Table* table_;
  nccl::UniqueId id_;
  std::size_t group_size_;
  std::size_t group_rank_;
  std::atomic<nccl::Comm> comm_{nullptr};
  bool is_blocking_ = true;
  void* registration_ = nullptr;
};

}  // namespace roundel::gpu
