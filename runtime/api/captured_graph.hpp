// The replays of a CUDA graph that has captured collectives.
//
// A replay launches NCCL's kernels with no negotiation, and NCCL would pair them with whatever the
// other ranks launch next. So the members vote on each replay as a whole. A rank that replays
// another graph, or none, is then found as with any collective. A graph uses the communicator of
// the eager calls, because a second one would have to connect in the middle of the capture.
#pragma once

#include "runtime/api/runtime.hpp"

namespace roundel {

/// It does not keep the runtime alive. One thread at a time.
class CapturedGraph {
 public:
  /// Takes the collectives that have been captured since the last one was made, once they are all
  /// part of the graph.
  explicit CapturedGraph(Runtime& runtime, const WaitOptions& options = {});

  [[nodiscard]] bool has_collectives() const { return !votes_.empty(); }
  /// Waits until every member is about to replay this graph, and has launched what it had submitted
  /// before. Throws CollectiveError if one cannot.
  void before_replay(Runtime& runtime, const WaitOptions& options = {});
  /// Has the replay that is now on `stream` watched for errors and for dead peers.
  void after_replay(Runtime& runtime, gpu::StreamHandle stream) const;

 private:
  static void wait_for_launches(Runtime& runtime, ProcessSetWorker& worker,
                                const WaitOptions& options);

  std::vector<PreparedOperation> votes_;  // for each process set, in the order of their ids
};

}  // namespace roundel
