// Binds a rank to one GPU.
#pragma once

#include <functional>
#include <mutex>

#include "runtime/submission/request.hpp"
#include "runtime/submission/stream_sync.hpp"

namespace roundel {

/// Returns the CUDA and NCCL interface, which it loads on first use. Tests pass a simulated one.
using ApiLoader = std::function<gpu::Api&()>;

/// Chooses the rank's GPU: the one that the program has made current, or else the one that the
/// local rank selects. The choice follows the program until the first GPU tensor is submitted, and
/// is fixed from then on. CUDA is not touched before the first call. Any thread may call anything.
class GpuBinding {
 public:
  GpuBinding(ApiLoader load_api, int local_rank)
      : load_api_(std::move(load_api)), local_rank_(local_rank) {}

  /// The GPU's ordinal, or kHost if none is visible. It creates no context. Throws CollectiveError
  /// if CUDA cannot be used.
  int choose();
  /// The table of CUDA and NCCL functions. Throws CollectiveError in a build without CUDA.
  gpu::Api& api() { return load_api_(); }
  /// The GPU that the calling thread has made current, if any.
  std::optional<int> current() { return load_api_().current_device(); }
  /// What choose() last returned, or kHost. It is safe to call in a forked child.
  [[nodiscard]] int last_choice() const { return choice_; }

  /// Creates the StreamSync of a request that has GPU tensors, and fixes the choice of GPU. Throws
  /// UsageError if the tensors are on another GPU or the stream's capture cannot take the request,
  /// and CollectiveError if this GPU cannot be used.
  std::unique_ptr<StreamSync> begin_stream_sync(const Request& request);
  /// The same for an identity contribution, which has no stream of the framework's to wait for.
  std::unique_ptr<StreamSync> begin_internal_stream_sync();
  /// Returns a stream that waits for all the work enqueued on the GPU so far. It stands in for the
  /// stream of a framework that does not expose its own. See gpu::Api::record_all().
  gpu::StreamHandle stream_behind_all_work();

  /// The rank's GPU. A StreamSync must have been created first.
  [[nodiscard]] const gpu::Device& device() const { return allocation_stream_->device(); }

 private:
  // These need the mutex.
  int follow_the_program();
  int need_gpu();
  void fix_choice(int ordinal);

  ApiLoader load_api_;
  int local_rank_;
  std::atomic<int> choice_{kHost};
  std::mutex mutex_;
  std::unique_ptr<gpu::Stream> allocation_stream_;  // set once, which fixes the choice
  std::shared_ptr<gpu::EventPool> events_;          // likewise
  Captures captures_;
};

}  // namespace roundel
