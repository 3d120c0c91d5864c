#include "runtime/doctor/facts.hpp"

#include <fmt/format.h>

#include "common/gpus.hpp"
#include "ops/cpu/reduce_simd.hpp"
#include "ops/mpi/mpi_transport.hpp"
#include "ops/nccl/device.hpp"

namespace roundel::doctor {
namespace {

void add_gpu_facts(const Environment& environment, Environment& facts) {
  gpu::Api& api = gpu::load_api();
  const gpu::Versions versions = api.versions();
  facts["cuda"] = gpu::version_text(versions.toolkit);
  facts["architectures"] = versions.architectures;
  if (versions.driver != 0) facts["driver"] = gpu::version_text(versions.driver);
  const gpu::nccl::Library& nccl = api.nccl();
  if (nccl.problem.empty()) {
    facts["nccl"] = gpu::nccl::version_text(nccl.version);
  } else {
    facts["nccl_problem"] =
        fmt::format("there is {}. PyTorch's CUDA wheels bring one", nccl.problem);
  }
  try {
    if (expects_gpu(environment)) gpu::count_devices(api);
  } catch (const CollectiveError& error) {
    facts["gpu_problem"] = error.what();
  }
}

}  // namespace

bool expects_gpu(const Environment& environment) {
  return !visible_gpus(environment, count_gpu_devices()).empty();
}

std::string list_facts(const Environment& environment) {
  Environment facts{{"mpi", mpi::library_name()}, {"simd", cpu::simd_target()}};
  try {
    add_gpu_facts(environment, facts);
  } catch (const CollectiveError& error) {
    facts["nccl_problem"] = error.what();
  }
  std::string lines;
  for (const auto& [name, value] : facts) lines += fmt::format("{}={}\n", name, value);
  return lines;
}

}  // namespace roundel::doctor
