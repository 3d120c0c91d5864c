// Tests the simulated GPU itself. Other tests that pass on it mean something only if it notices
// each broken rule.
#include <doctest/doctest.h>

#include "tests/support/gpu_world.hpp"

namespace roundel::test {
namespace {

using gpu::nccl::Op;
using gpu::nccl::Table;
using gpu::nccl::Type;

void run_to_end(Task task) {
  while (!task.done()) task.poll();
}

Task finish_call(gpu::Communicator& communicator) { co_await communicator.finish_call(); }

/// One of two processes, with two communicators between them.
struct Process {
  Process(const ScratchFolder& folder, int number, int nccl_version = Simulation().nccl_version)
      : rank(number),
        gpu({.message_folder = folder.path,
             .process = number,
             .nccl_version = nccl_version,
             .nccl_blocks = false}) {
    gpu.set_device(rank);
    for (const char name : {'a', 'b'}) {
      run_to_end(communicators.emplace_back(device, gpu::nccl::UniqueId{{name}}, 2, rank).open());
    }
  }

  void allreduce(std::size_t communicator, std::size_t count = 1, std::size_t offset = 0) {
    communicators[communicator].issue(stream, &Table::all_reduce, data, data + offset, count,
                                      Type::kFloat32, Op::kSum);
    run_to_end(finish_call(communicators[communicator]));
  }

  void swap_with_peer(std::size_t communicator) {
    gpu::Communicator& one = communicators[communicator];
    one.group([&] {
      one.issue(stream, &Table::send, data, 1, Type::kInt8, 1 - rank);
      one.issue(stream, &Table::recv, data + 1, 1, Type::kInt8, 1 - rank);
    });
    run_to_end(finish_call(one));
  }

  SimulatedGraph& capture(const std::function<void()>& work) {
    gpu.drain();
    SimulatedGraph& graph = gpu.begin_capture(stream.handle());
    work();
    gpu.end_capture(graph);
    return graph;
  }

  [[nodiscard]] gpu::Event recorded() const {
    gpu::Event event(device);
    stream.record(event);
    return event;
  }

  /// Returns with a launch in progress.
  void begin_allreduce() {
    do {
      communicators[0].issue(stream, &Table::all_reduce, data, data, 1, Type::kFloat32, Op::kSum);
    } while (!communicators[0].is_in_progress());
  }

  int rank;
  SimulatedGpu gpu;
  gpu::Device device{gpu, rank};
  gpu::Stream stream{device};
  std::byte* data = stream.allocate(64);
  std::deque<gpu::Communicator> communicators;
};

/// The first violation on rank 0. A stream may take a while to reach it.
doctest::String violation_of(const std::function<void(Process&)>& misuse) {
  const ScratchFolder folder;
  std::vector<std::string> violations;
  run_threads(2, [&](std::size_t rank) {
    Process process(folder, static_cast<int>(rank));
    message_of<CollectiveError>([&] { misuse(process); });
    const Clock::time_point deadline = Clock::now() + std::chrono::seconds(10);
    while (process.gpu.violations().empty() && Clock::now() < deadline) std::this_thread::yield();
    process.gpu.network().abort_all();
    process.gpu.drain();
    if (rank == 0) violations = process.gpu.violations();
    process.gpu.set_device(process.rank);
  });
  return violations.empty() ? "none" : violations.front().c_str();
}

}  // namespace

TEST_CASE("the simulation notices each broken rule") {
  const std::vector<std::pair<const char*, std::function<void(Process&)>>> rules{
      {"differ in order or arguments",
       [](Process& one) {
         one.allreduce(one.rank);
         one.allreduce(1 - one.rank);
       }},
      {"differ in order or arguments", [](Process& one) { one.allreduce(0, 1 + one.rank); }},
      {"has not been recorded", [](Process& one) { one.stream.wait(gpu::Event(one.device)); }},
      {"not of the stream's device",
       [](Process& one) { one.stream.record(gpu::Event(gpu::Device(one.gpu, 3))); }},
      {"a communicator was used with the wrong current device",
       [](Process& one) {
         one.gpu.set_device(3);
         one.allreduce(0);
       }},
      {"a stream was used with the wrong current device",
       [](Process& one) {
         one.gpu.set_device(3);
         one.gpu.copy(one.data, one.data + 1, 1, one.stream.handle());
       }},
      {"a launch of NCCL's on it was in progress",
       [](Process& one) {
         one.begin_allreduce();
         one.stream.record(gpu::Event(one.device));
       }},
      {"while the last was in progress",
       [](Process& one) {
         one.begin_allreduce();
         one.allreduce(0);
       }},
      {"not in place", [](Process& one) { one.allreduce(0, 2, 4); }},
      {"outside a group",
       [](Process& one) {
         one.communicators[0].issue(one.stream, &Table::send, one.data, 1, Type::kInt8,
                                    1 - one.rank);
       }},
      {"freed",
       [](Process& one) {
         one.stream.free(one.data);
         one.allreduce(0);
       }},
      {"registered at",
       [](Process& one) {
         if (one.rank == 0) one.communicators[0].register_buffer({one.data, 64});
         one.allreduce(0);
       }},
      {"registered at",
       [](Process& one) {
         one.communicators[0].register_buffer({one.data, 64});
         one.data += sizeof(float) * static_cast<std::size_t>(one.rank);
         one.allreduce(0);
       }},
      {"captured true",
       [](Process& one) {
         if (one.rank == 0) return one.allreduce(0);
         one.capture([&] { one.allreduce(0); }).replay(*one.gpu.queue_of(nullptr));
       }},
      {"closed while a graph had it",
       [](Process& one) {
         one.capture([&] { one.allreduce(0); });
         one.communicators[0].close().poll();
       }},
      {"has not waited for",
       [](Process& one) {
         one.capture([&] {
           const gpu::Stream other(one.device);
           other.wait(one.recorded());
           other.clear({one.data, 1});
         });
       }},
      {"waited for work outside it",
       [](Process& one) {
         const gpu::Event earlier = one.recorded();
         one.capture([&] { one.stream.wait(earlier); });
       }},
      {"an event of a capture was used outside it",
       [](Process& one) { one.capture([&] { std::ignore = one.recorded().has_passed(); }); }},
      {"synchronised during a capture",
       [](Process& one) { one.capture([&] { one.gpu.free(one.data); }); }},
      {"out of bounds", [](Process& one) { one.allreduce(0, 17); }},
      {"not the device's", [](Process& one) {
         static std::byte host{};
         one.stream.convert({}, {{&host, one.data, 1}});
       }}};
  for (const auto& [expected, misuse] : rules) {
    const doctest::String violation = violation_of(misuse);
    CHECK(violation == doctest::Contains(expected));
  }
}

TEST_CASE("non-blocking communicators have the faults of each old release of NCCL") {
  struct Faults {
    int version;
    bool after_allreduce;  // whether using a second communicator then crashes
    bool after_sending;
    bool touches_gpu_0;
  };
  for (const Faults& faults : {Faults{21806, false, false, true},
                               {21903, false, true, true},
                               {22105, false, true, true},
                               {22304, true, true, true},
                               {22403, true, true, false},
                               {22501, true, true, false},
                               {22602, false, false, false}}) {
    for (const bool sends : {false, true}) {
      const ScratchFolder folder;
      run_threads(2, [&](std::size_t rank) {
        CAPTURE(faults.version);
        Process one(folder, static_cast<int>(rank), faults.version);
        sends ? one.swap_with_peer(0) : one.allreduce(0);
        const bool crashes = sends ? faults.after_sending : faults.after_allreduce;
        if (crashes) {
          CHECK_THROWS_AS(one.allreduce(1), CollectiveError);
        } else {
          one.allreduce(1);
        }
        one.gpu.synchronize();
        CHECK(one.gpu.violations().size() == (crashes ? 1 : 0));
        CHECK(one.gpu.contexts().contains(0) == (faults.touches_gpu_0 || rank == 0));
      });
    }
  }
}

TEST_CASE("before NCCL 2.19, only the thread that began a call can abort it") {
  for (const int version : {21806, 21903}) {
    const ScratchFolder folder;
    SimulatedGpu gpu(
        {.message_folder = folder.path, .nccl_version = version, .nccl_blocks = false});
    gpu.set_device(0);
    const std::array lonely{
        std::make_shared<gpu::Communicator>(gpu::Device(gpu, 0), gpu::nccl::UniqueId{{'a'}}, 2, 0)};
    Task opening = lonely[0]->open();
    opening.poll();
    gpu::Communicator::abort(lonely);
    CHECK(gpu.violations().size() == (version == 21806 ? 1 : 0));
  }
}

TEST_CASE("simulated memory is poisoned when it is freed") {
  SimulatedGpu gpu({});
  void* data = nullptr;
  gpu.allocate(data, sizeof(float));
  *static_cast<float*>(data) = 1;
  gpu.free(data);
  CHECK(std::isnan(*static_cast<float*>(data)));
}

}  // namespace roundel::test
