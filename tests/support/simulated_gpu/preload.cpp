// A library for LD_PRELOAD, which makes an installed Roundel use the simulated GPU.
// tests/support/simulated_torch.py imitates torch.cuda with its C functions.
#include <fmt/format.h>
#include <fmt/ranges.h>

#include "tests/support/simulated_gpu/simulated_nccl.hpp"

namespace roundel::test {
namespace {

std::optional<std::string> variable(const char* name) {
  const char* value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe): read as CUDA does
  return value == nullptr ? std::nullopt : std::optional<std::string>(value);
}

Simulation from_environment() {
  Simulation setup;
  setup.message_folder = variable("JOB_SCRATCH").value_or("");
  setup.process = std::stoi(variable("OMPI_COMM_WORLD_RANK").value_or("0"));
  setup.seed += static_cast<std::uint64_t>(setup.process);
  setup.allows_foreign_memory = true;
  setup.driver = std::stoi(variable("SIMULATED_DRIVER").value_or("13000"));
  setup.nccl_version = std::stoi(variable("SIMULATED_NCCL").value_or("22809"));
  if (!variable("SIMULATED_NCCL_IGNORES_HOSTID"))
    setup.nccl_host = variable("NCCL_HOSTID").value_or("");
  // SIMULATED_GPUS is for a process whose CUDA_VISIBLE_DEVICES must hide the real GPUs.
  auto visible = variable("SIMULATED_GPUS");
  if (!visible) visible = variable("CUDA_VISIBLE_DEVICES");
  if (visible) {
    setup.visible_gpus.clear();
    std::istringstream entries(*visible);
    for (std::string entry; std::getline(entries, entry, ',');) setup.visible_gpus.push_back(entry);
  }
  return setup;
}

SimulatedGpu& simulation() {
  static auto* const one = new SimulatedGpu(from_environment());
  return *one;
}

Queue& queue_of(gpu::StreamHandle stream) { return *simulation().queue_of(stream); }

const char* keep(std::string text) {
  static std::string kept;
  return (kept = std::move(text)).c_str();
}

}  // namespace

extern "C" {

ROUNDEL_API int simulated_set_device(int ordinal) {
  return static_cast<int>(simulation().set_device(ordinal));
}
ROUNDEL_API int simulated_current_device() { return simulation().current_device().value_or(-1); }
ROUNDEL_API int simulated_device_count() {
  return static_cast<int>(simulation().setup.visible_gpus.size());
}

ROUNDEL_API gpu::StreamHandle simulated_new_stream() {
  gpu::StreamHandle stream = nullptr;
  simulation().create_stream(stream);
  return stream;
}
ROUNDEL_API void simulated_synchronize(gpu::StreamHandle stream) { queue_of(stream).mark().wait(); }
ROUNDEL_API void simulated_synchronize_device() { simulation().drain(); }
ROUNDEL_API void simulated_wait_stream(gpu::StreamHandle stream, gpu::StreamHandle other) {
  gpu::EventHandle event = nullptr;
  simulation().create_event(event, false);
  simulation().record(event, other);
  simulation().wait(stream, event);
  simulation().destroy_event(event);
}
/// Has the stream call `kernel`.
ROUNDEL_API void simulated_launch(gpu::StreamHandle stream, void (*kernel)()) {
  simulation().submit(queue_of(stream), [kernel](Queue& queue) { queue.push(kernel); });
}

ROUNDEL_API bool simulated_is_capturing(gpu::StreamHandle stream) {
  return queue_of(stream).capture != nullptr;
}
ROUNDEL_API SimulatedGraph* simulated_begin_capture(gpu::StreamHandle stream) {
  return &simulation().begin_capture(stream);
}
/// CUDA reports work that is not joined to the program, which may go on. So that is no violation.
ROUNDEL_API bool simulated_end_capture(SimulatedGraph* graph) {
  return simulation().try_end_capture(*graph);
}
ROUNDEL_API void simulated_replay(SimulatedGraph* graph, gpu::StreamHandle stream) {
  graph->replay(queue_of(stream));
}
ROUNDEL_API void simulated_destroy_graph(SimulatedGraph* graph) {
  simulation().destroy_graph(*graph);
}

ROUNDEL_API void simulated_copy(gpu::StreamHandle stream, void* to, void* from, std::size_t size) {
  simulation().copy(to, from, size, stream);
}
ROUNDEL_API void simulated_delay(gpu::StreamHandle stream, int milliseconds) {
  queue_of(stream).push(
      [milliseconds] { std::this_thread::sleep_for(std::chrono::milliseconds(milliseconds)); });
}
/// Stops the stream until the result is passed to simulated_release().
ROUNDEL_API std::promise<void>* simulated_hold(gpu::StreamHandle stream) {
  return new std::promise<void>(queue_of(stream).hold());
}
ROUNDEL_API void simulated_release(std::promise<void>* gate) {
  std::unique_ptr<std::promise<void>>(gate)->set_value();
}

ROUNDEL_API void simulated_cut_off() { simulation().network().cut_off(); }
ROUNDEL_API int simulated_nccl_calls() {
  return static_cast<int>(simulation().network().calls().size());
}
ROUNDEL_API std::size_t simulated_sent_bytes() { return simulation().counts[Counted::kSentBytes]; }
ROUNDEL_API const char* simulated_nccl_algorithm() {
  return keep(simulation().network().algorithm());
}
ROUNDEL_API const char* simulated_violations() {
  return keep(fmt::format("{}", fmt::join(simulation().violations(), "\n")));
}
ROUNDEL_API const char* simulated_contexts() {
  return keep(fmt::format("{}", fmt::join(simulation().contexts(), ",")));
}

}  // extern "C"

}  // namespace roundel::test

roundel::gpu::Api& roundel::gpu::load_api() { return test::simulation(); }
