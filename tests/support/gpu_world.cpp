#include "tests/support/gpu_world.hpp"

#include <doctest/doctest.h>
#include <fcntl.h>
#include <unistd.h>

#include "runtime/base/threads.hpp"
#include "tests/support/simulated_gpu/message_files.hpp"

namespace roundel::test {

ScratchFolder::ScratchFolder() {
  std::string pattern = std::filesystem::temp_directory_path() / "roundel-XXXXXX";
  REQUIRE(mkdtemp(pattern.data()) != nullptr);
  path = pattern;
}

void GpuWorld::run(const std::function<void(GpuRank)>& body) const {
  const ScratchFolder folder;
  auto transports = thread_transports(hosts);
  run_threads(hosts.size(), [&](std::size_t index) {
    const auto rank = static_cast<int>(index);
    Simulation setup{.message_folder = folder.path, .process = rank, .seed = index + 1};
    for (std::string& bus : setup.visible_gpus) bus += std::to_string(hosts[index]);
    setup.connects_on_launch_thread = true;
    if (configure) configure(rank, setup);
    SimulatedGpu gpu(setup);
    {
      const Transport& transport = *transports[index];
      const auto runtime = std::make_shared<Runtime>(std::move(transports[index]), environment,
                                                     [&gpu]() -> gpu::Api& { return gpu; });
      body({rank, *runtime, gpu, transport});
      runtime->shutdown();
    }
    gpu.drain();
    CHECK(gpu.contexts().size() <= 1);
    if (fails) return;
    for (const std::string& violation : gpu.violations()) FAIL_CHECK(violation);
    CHECK(gpu.resources_held() == 0);
  });
}

std::string log_of(const std::function<void()>& action) {
  const ScratchFolder folder;
  const std::filesystem::path log = folder.path / "log";
  const int original = dup(STDERR_FILENO);
  const int file = open(log.c_str(), O_WRONLY | O_CREAT, S_IRUSR | S_IWUSR);
  dup2(file, STDERR_FILENO);
  const AtScopeEnd restore([&] {
    dup2(original, STDERR_FILENO);
    close(original);
    close(file);
  });
  action();
  return read_if_exists(log).value_or("");
}

}  // namespace roundel::test
