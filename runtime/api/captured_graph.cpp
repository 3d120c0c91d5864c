#include "runtime/api/captured_graph.hpp"

#include <fmt/format.h>

namespace roundel {

CapturedGraph::CapturedGraph(Runtime& runtime, const WaitOptions& options) {
  std::vector<Request> requests;
  {
    const std::lock_guard lock(runtime.sets_mutex_);
    for (const auto& [id, set] : runtime.sets_) {
      const std::optional<std::uint64_t> number =
          set.worker ? set.worker->end_capture() : std::nullopt;
      if (!number) continue;
      Request& request = requests.emplace_back();
      request.process_set = id;
      request.name = fmt::format("replay of CUDA graph {}", *number);
      request.is_captured = true;
    }
  }
  for (Request& request : requests) {
    votes_.push_back(runtime.prepare(std::move(request)));
    if (const auto worker = votes_.back().worker_.lock())
      wait_for_launches(runtime, *worker, options);
  }
}

void CapturedGraph::wait_for_launches(Runtime& runtime, ProcessSetWorker& worker,
                                      const WaitOptions& options) {
  for (const std::shared_ptr<Operation>& operation : runtime.engine_.gpu_operations_of(worker)) {
    runtime.engine_.wait({&operation->completion, &worker}, options);
  }
}

void CapturedGraph::before_replay(Runtime& runtime, const WaitOptions& options) {
  for (PreparedOperation& vote : votes_) {
    const std::shared_ptr<ProcessSetWorker> worker = vote.worker_.lock();
    if (!worker || !worker->belongs_to(runtime.context_)) {
      throw UsageError(
          "this CUDA graph has collectives from before shutdown(), or of a process set that has "
          "been removed; capture it again");
    }
    wait_for_launches(runtime, *worker, options);
    runtime.start(vote, Then::kWait).wait(options);
  }
}

void CapturedGraph::after_replay(Runtime& runtime, gpu::StreamHandle stream) const {
  if (votes_.empty()) return;
  auto replay = std::make_shared<Operation>();
  replay->key = "the " + votes_.front().request().name;
  replay->request.stream = stream;
  replay->stream_sync = runtime.binding().begin_stream_sync(replay->request);
  replay->stream_sync->commit();
  replay->stream_sync->end(replay->stream_sync->origin());
  runtime.engine_.watch_on_gpu(std::move(replay));
}

}  // namespace roundel
