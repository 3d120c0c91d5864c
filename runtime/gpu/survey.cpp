#include "runtime/gpu/survey.hpp"

#include <fmt/format.h>

namespace roundel {
namespace {

constexpr std::string_view kGpus = "gpus";
constexpr std::string_view kNcclVersions = "versions";
constexpr std::string_view kNcclProblems = "problems";

}  // namespace

Claims describe_gpu(const gpu::Device& device, int rank, int host) {
  const RankSet self(rank);
  Claims claims;
  // A GPU is identified by host and PCI bus id, as NCCL does. Ordinals differ between processes.
  const gpu::DeviceInfo info = device.info();
  claims.add(kGpus, fmt::format("{}\nthe {} at {}", host, info.name, info.bus_id), self);
  const gpu::nccl::Library& nccl = device.api().nccl();
  if (nccl.problem.empty()) {
    claims.add(kNcclVersions, gpu::nccl::version_text(nccl.version), self);
  } else {
    claims.add(kNcclProblems, nccl.problem, self);
  }
  return claims;
}

std::string why_nccl_is_missing(const Claims& survey) {
  if (const auto problems = survey.subjects.find(kNcclProblems);
      problems != survey.subjects.end()) {
    return describe(problems->second, "has", "have") +
           ". PyTorch's CUDA wheels bring one; or install it, and put its folder in "
           "LD_LIBRARY_PATH";
  }
  const Variants& versions = survey.subjects.find(kNcclVersions)->second;
  if (versions.size() == 1) return {};
  return fmt::format("the versions of NCCL differ: {}. Use one environment on every host",
                     describe(versions, "has", "have"));
}

std::string why_gpus_are_shared(const Claims& survey) {
  for (const auto& [gpu, ranks] : survey.subjects.find(kGpus)->second) {
    if (ranks.size() == 1) continue;
    return fmt::format(
        "{} share one GPU ({}), which NCCL does not allow. Start one rank for each GPU, "
        "call init() before using CUDA, and put tensors on hvd.device()",
        ranks.describe(), gpu.substr(gpu.find('\n') + 1));
  }
  return {};
}

}  // namespace roundel
