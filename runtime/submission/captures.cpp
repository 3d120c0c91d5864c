#include "runtime/submission/captures.hpp"

namespace roundel {

std::shared_ptr<Capture> Captures::of(const gpu::Stream& origin) {
  const gpu::CaptureId id = origin.capture();
  if (id == gpu::kNoCapture) return nullptr;
  const auto known = std::ranges::find(all_, id, &Capture::id);
  if (known != all_.end()) return *known;

  const auto token = std::make_shared<char>();
  origin.device().call(&gpu::Api::give_to_graph, origin.handle(), token);
  auto capture =
      std::make_shared<Capture>(Capture{id, token, gpu::PipelineResources(origin.device())});
  const auto gone =
      std::ranges::find_if(all_, [](const auto& one) { return one->graph.expired(); });
  if (gone == all_.end()) return all_.emplace_back(std::move(capture));
  // Freeing memory would wait for the device, which ends a capture. So the new graph inherits it.
  for (std::size_t half = 0; half < capture->resources.halves.size(); ++half) {
    capture->resources.halves[half].memory = (*gone)->resources.halves[half].memory;
  }
  return *gone = std::move(capture);
}

}  // namespace roundel
