// An operation: a submitted request, with the state that it gathers until it completes.
#pragma once

#include <atomic>
#include <chrono>
#include <list>
#include <memory>
#include <unordered_set>

#include "ops/buffer.hpp"
#include "runtime/base/rank_set.hpp"
#include "runtime/submission/request.hpp"
#include "runtime/submission/stream_sync.hpp"

namespace roundel {

/// A flag that says that something has ended, with its error if it failed. It is set under the
/// engine's progress lock. Any thread may call done(), and once that is true, error().
class Completion {
 public:
  [[nodiscard]] bool done() const { return done_; }
  /// Empty after a success.
  [[nodiscard]] const std::string& error() const { return error_; }

  void end(std::string error = {}) {
    if (done()) return;
    error_ = std::move(error);
    done_ = true;
  }
  /// Clears the flag, for the next start of a persistent operation.
  void restart() {
    error_.clear();
    done_.store(false, std::memory_order_relaxed);
  }

 private:
  std::string error_;
  std::atomic<bool> done_{false};
};

/// The row-major output of an allgather, alltoall or reducescatter.
struct OperationResult {
  std::shared_ptr<std::byte> data;  // null if the result is on the GPU, in the StreamSync
  std::size_t size = 0;             // in bytes
  std::vector<std::int64_t> shape;
  std::vector<std::int64_t> rows_from;  // by group rank; empty for reducescatter
};

/// One collective call in flight. It belongs to the engine, under its progress lock, from
/// submission until `completion` is done, and then to the caller. For GPU tensors, done means that
/// the work has been enqueued on a stream.
struct Operation : Proposal {
  Request request;
  std::shared_ptr<void> memory;  // the owner of the request's tensors, if the caller is not
  OperationResult result;
  Completion completion;
  std::unique_ptr<StreamSync> stream_sync;  // null unless it has GPU tensors

  /// Whether it failed only because the members' requests do not match. Its process set stays
  /// usable.
  bool is_refused = false;
  RankSet absent;         // the members that had called join(), and so had no data
  int last_to_join = -1;  // the result of a join
  int source = kNoPeer;   // the rank that a receive has matched
  Buffer identities;      // the memory of an identity contribution's host tensors

  /// The ranks' tensors differ in memory layout, so all must send theirs in row-major order.
  bool needs_row_major = false;
  std::size_t unfinished_parts = 0;  // how many of its Parts the Executor has yet to run
  /// When the watchdog's tick first saw the operation. Submission itself reads no clock.
  std::optional<std::chrono::milliseconds> noticed_at;
  std::uint64_t trace_id = 0;  // 0 unless it is recorded in the timeline
  /// Its node in the ProcessSetWorker's list, so that it can be removed without a search.
  std::list<std::shared_ptr<Operation>>::iterator position_in_worker;
  /// Its nodes of the worker's list and set of names. It holds them between starts, so that a
  /// persistent operation allocates none.
  std::list<std::shared_ptr<Operation>> spare_list_node;
  std::unordered_set<std::string_view>::node_type spare_name_node;

  /// Forgets what the last start has gathered.
  void restart() {
    if (ordinal != 0) key.clear();
    ordinal = trace_id = 0;
    is_refused = needs_row_major = false;
    noticed_at.reset();
    completion.restart();
  }
};

}  // namespace roundel
