// What Roundel keeps for each CUDA graph that has captured a collective.
//
// A stream that waits for an event of a capture becomes part of it, and a replay runs on whichever
// stream the program likes. So a graph shares neither streams nor a fusion buffer with other work.
#pragma once

#include "ops/nccl/pipeline.hpp"

namespace roundel {

/// The error for a capture that would have to set up the GPU or NCCL.
inline constexpr std::string_view kNeedsWarmUp =
    "a CUDA graph cannot capture the first collective on a process set's GPUs; run the step once "
    "before capturing it";

/// One capture of a CUDA graph. Only the task that launches its operations may use `resources`.
struct Capture {
  gpu::CaptureId id;
  std::weak_ptr<void> graph;  // expires once the graph can no longer be replayed
  gpu::PipelineResources resources;
};

/// A rank's captures. One thread at a time.
class Captures {
 public:
  /// The capture that `origin` is part of, or null if it is not capturing.
  std::shared_ptr<Capture> of(const gpu::Stream& origin);

 private:
  std::vector<std::shared_ptr<Capture>> all_;
};

}  // namespace roundel
