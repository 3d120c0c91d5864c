// A request on its way through the runtime.
#pragma once

#include <atomic>
#include <chrono>
#include <list>
#include <memory>

#include "ops/buffer.hpp"
#include "runtime/base/rank_set.hpp"
#include "runtime/submission/request.hpp"
#include "runtime/submission/stream_sync.hpp"

namespace roundel {

/// Ended once, under the progress lock. Any thread may ask done(), and then read the rest.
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

 private:
  std::string error_;
  std::atomic<bool> done_{false};
};

/// The row-major output of an allgather, alltoall or reducescatter.
struct Result {
  std::shared_ptr<std::byte> data;  // unless it is on the GPU, where the handover has it
  std::size_t size = 0;             // in bytes
  std::vector<std::int64_t> shape;
  std::vector<std::int64_t> rows_from;  // by member; empty for reducescatter
};

/// Belongs to the engine, under its progress lock, from submission until `completion` is done;
/// then to the caller. For GPU tensors, done means that the work is on a stream.
struct Operation : Proposal {
  Request request;
  Result result;
  Completion completion;
  std::unique_ptr<StreamSync> stream_sync;  // null unless it has GPU tensors

  /// It failed because the members' requests do not fit together, and its process set lives on.
  bool is_refused = false;
  RankSet absent;         // the members that had joined, and stood in
  int last_to_join = -1;  // the result of a join
  Buffer zeros;           // the host tensors of a stand-in

  /// The ranks' tensors differ in memory layout, so all must send theirs in row-major order.
  bool needs_row_major = false;
  std::size_t unfinished_parts = 0;
  /// When the watchdog first saw it, which keeps the clock off the fast path.
  std::optional<std::chrono::milliseconds> noticed_at;
  std::uint64_t trace_id = 0;  // unless it is in the timeline
  std::list<std::shared_ptr<Operation>>::iterator position_in_worker;
};

}  // namespace roundel
