#include "runtime/gpu/route.hpp"

#include <fmt/format.h>

#include <utility>

#include "ops/adasum/adasum_backend.hpp"
#include "ops/nccl/lone_backend.hpp"
#include "ops/nccl/nccl_backend.hpp"
#include "ops/nccl/staged_backend.hpp"
#include "runtime/executor.hpp"
#include "runtime/gpu/device_workspace.hpp"
#include "runtime/gpu/survey.hpp"

namespace roundel {
namespace {

constexpr std::string_view kUniqueId = "id";
constexpr std::string_view kDeterministic = "deterministic";
constexpr std::string_view kUsersAlgorithms = "algorithms";
constexpr std::string_view kProblems = "problems";

struct LatestTime final : Mergeable {
  void encode(std::string& bytes) const override { wire::put_number(bytes, time); }
  void merge(std::string_view encoded) override {
    time = std::max(time, wire::Reader(encoded).number());
  }

  LaunchOrder::Time time = 0;
};

std::vector<Operation*> borrowed(const GpuRoute::Operations& operations) {
  std::vector<Operation*> pointers;
  pointers.reserve(operations.size());
  for (const auto& operation : operations) pointers.push_back(operation.get());
  return pointers;
}

/// NCCL's order of addition depends on where an element lies in its call, so a group's bits would
/// depend on what happened to be ready with it.
FusionPolicy nccl_fusion(const Settings& settings) {
  return {std::min(settings.fusion_threshold, settings.gpu_buffer_size), true};
}

}  // namespace

/// Used on the launch thread alone.
struct GpuRoute::NcclPath {
  NcclPath(const Site& site, const std::vector<int>& ranks, std::size_t member,
           const gpu::nccl::UniqueId& id)
      : thread(site.gpu->launches.get()),
        resources(site.gpu->nccl_resources),
        communicator(
            std::make_shared<gpu::Communicator>(resources->stream, id, ranks.size(), member)),
        backend(*communicator, {resources->buffer.get(), resources->buffer_size},
                site.settings.nccl_half_sums != 0),
        workspace(resources->stream),
        executor(backend, workspace, ranks, site.placement.rank, nccl_fusion(site.settings)) {}

  static Task launch(std::shared_ptr<NcclPath> path, Operations operations) {
    for (const auto& operation : operations) path->thread->watch(operation);
    if (!path->communicator->is_open()) {
      path->thread->watch(path->communicator);
      co_await path->communicator->open();
    }
    const std::vector<Operation*> pointers = borrowed(operations);
    co_await path->executor.run(pointers);
  }

  static Task close(std::shared_ptr<NcclPath> path) {
    co_await until([&path] { return !path->thread->has_work_in_flight(); });
    if (path->communicator->is_open()) co_await path->communicator->close();
  }

  LaunchThread* thread;
  std::shared_ptr<const NcclResources> resources;
  std::shared_ptr<gpu::Communicator> communicator;
  gpu::NcclBackend backend;
  DeviceWorkspace workspace;
  Executor executor;
};

struct GpuRoute::StagedPath {
  // Adasum averages the GPUs of a host first, as Horovod's does with NCCL. Programs scale their
  // learning rate for that.
  StagedPath(const Site& site, const std::vector<int>& ranks, std::size_t member, Backend& inner)
      : host(inner, member, site.hosts_of(ranks)),
        backend(backend_for(site, ranks.size(), member, host)),
        workspace(site.gpu->staging->stream()),
        executor(*backend, workspace, ranks, site.placement.rank,
                 {site.settings.fusion_threshold}) {}

  static std::unique_ptr<Backend> backend_for(const Site& site, std::size_t members,
                                              std::size_t member, Backend& host) {
    gpu::Staging& staging = *site.gpu->staging;
    if (members == 1) return std::make_unique<gpu::LoneBackend>(staging.stream());
    return std::make_unique<gpu::StagedBackend>(host, staging, member,
                                                site.settings.gpu_buffer_size);
  }

  adasum::AdasumBackend host;
  std::unique_ptr<Backend> backend;
  DeviceWorkspace workspace;
  Executor executor;
};

GpuRoute::GpuRoute(const Site& site, int process_set, const std::vector<int>& ranks, Link& link)
    : site_(&site), id_(process_set), ranks_(&ranks), link_(&link) {}

GpuRoute::~GpuRoute() = default;

Task GpuRoute::connect(std::string& refusal) {
  if (nccl_ || staged_) co_return;
  const auto wanted = static_cast<GpuPath>(site_->settings.gpu_path);
  if (wanted == GpuPath::kHost || (wanted == GpuPath::kAuto && ranks_->size() == 1)) {
    connect_staged({});
    co_return;
  }
  const int rank = site_->placement.rank;
  Claims survey = describe_gpu(site_->gpu->binding.device(), rank,
                               site_->transport->hosts()[static_cast<std::size_t>(rank)]);
  co_await link_->channel->exchange(survey);
  std::string obstacle = why_nccl_is_missing(survey);
  // Asked for by name, NCCL is left to judge this: its newest releases can be told to allow it.
  if (obstacle.empty() && wanted == GpuPath::kAuto) obstacle = why_gpus_are_shared(survey);

  if (obstacle.empty()) {
    co_await connect_nccl(refusal);
  } else if (wanted == GpuPath::kAuto) {
    connect_staged(obstacle);
  } else {
    refusal = "ROUNDEL_GPU_PATH is nccl, but " + obstacle;
  }
}

Task GpuRoute::connect_nccl(std::string& refusal) {
  Gpu& shared = *site_->gpu;
  const gpu::Device& device = shared.binding.device();
  const RankSet self(site_->placement.rank);
  Claims claims;
  if (shared.is_deterministic) claims.add(kDeterministic, {}, self);
  try {
    if (!shared.nccl_resources) {
      const std::size_t size =
          std::max(site_->settings.gpu_buffer_size, site_->placement.size * sizeof(double));
      shared.nccl_resources = std::make_shared<NcclResources>(
          NcclResources{gpu::Stream(device), device.allocate_fusion_buffer(size), size});
    }
    if (member() == 0) {
      const gpu::nccl::UniqueId id = gpu::make_unique_id(device.api().nccl().table);
      claims.add(kUniqueId, {id.bytes.data(), id.bytes.size()}, self);
    }
  } catch (const CollectiveError& error) {
    claims.add(kProblems, error.what(), self);
  }
  // Making the id has had NCCL copy its nccl.conf into the environment, so far on one member only.
  if (!shared.algorithms && gpu::nccl::are_algorithms_limited())
    claims.add(kUsersAlgorithms, {}, self);
  co_await compare_notes(claims, refusal);
  if (!refusal.empty()) co_return;

  // The members' choices of algorithm must match, so one that asks decides for all.
  if (claims.subjects.contains(kDeterministic) && !claims.subjects.contains(kUsersAlgorithms)) {
    shared.is_deterministic = true;
    if (!shared.algorithms) shared.algorithms.emplace(gpu::nccl::kRepeatableOnly);
  }
  if (!shared.launches) {
    shared.launches = std::make_unique<LaunchThread>(device, site_->placement.rank, site_->log,
                                                     shared.wake_engine);
  }
  wire::Reader id(claims.subjects.find(kUniqueId)->second.begin()->first);
  nccl_ = std::make_shared<NcclPath>(*site_, *ranks_, member(), id.raw<gpu::nccl::UniqueId>());
  shared.uses_nccl = true;
  site_->log.write(
      Log::Level::kInfo,
      fmt::format("{} uses NCCL {} on cuda:{}", name_of_set(id_),
                  gpu::nccl::version_text(device.api().nccl().version), device.ordinal()));
}

void GpuRoute::connect_staged(std::string_view obstacle) {
  Gpu& shared = *site_->gpu;
  if (!shared.staging) shared.staging = std::make_unique<gpu::Staging>(shared.binding.device());
  staged_ = std::make_unique<StagedPath>(*site_, *ranks_, member(), *link_->backend);
  if (!obstacle.empty() && !std::exchange(shared.has_fallen_back, true) && member() == 0) {
    site_->log.write(
        Log::Level::kWarning,
        fmt::format("GPU tensors go through host memory, which is slower, because {}", obstacle));
  }
}

Task GpuRoute::allocate_result(Operation& operation, std::string& refusal) {
  Claims claims;
  try {
    operation.handover->allocate_result(operation.result.size);
  } catch (const CollectiveError& error) {
    claims.add(kProblems, error.what(), RankSet(site_->placement.rank));
  }
  co_await compare_notes(claims, refusal);
}

Task GpuRoute::compare_notes(Claims& claims, std::string& refusal) {
  co_await link_->channel->exchange(claims);
  if (const auto problems = claims.subjects.find(kProblems); problems != claims.subjects.end()) {
    refusal = describe(problems->second, "found that", "found that");
  }
}

Task GpuRoute::run(Operations operations) {
  for (const auto& operation : operations) operation->handover->commit();
  if (nccl_) {
    // NCCL has no Adasum.
    const auto others = std::stable_partition(
        operations.begin(), operations.end(),
        [](const auto& operation) { return operation->request.op == ReduceOp::kAdasum; });
    Operations launched(others, operations.end());
    operations.erase(others, operations.end());
    if (!launched.empty()) co_await launch_in_order(NcclPath::launch(nccl_, std::move(launched)));
    if (operations.empty()) co_return;
    if (!staged_) connect_staged({});
  }
  const std::vector<Operation*> pointers = borrowed(operations);
  is_staging_ = true;
  co_await staged_->executor.run(pointers);
  is_staging_ = false;
}

Task GpuRoute::close() {
  if (!nccl_) co_return;
  co_await launch_in_order(NcclPath::close(nccl_));
  // A member that exited while another was still closing would be taken for dead.
  LatestTime nothing;
  co_await link_->channel->exchange(nothing);
}

void GpuRoute::drop() {
  nccl_.reset();
  staged_.reset();
}

// The members have just ended a round together, so none can keep this exchange waiting for long,
// and with it the other sets.
Task GpuRoute::launch_in_order(Task task) {
  LaunchThread& thread = *site_->gpu->launches;
  LatestTime latest;
  latest.time = thread.propose(id_);
  co_await link_->channel->exchange(latest);
  const auto launch = std::make_shared<LaunchThread::Launch>(std::move(task));
  thread.settle(id_, latest.time, launch);
  co_await until([&launch] { return launch->is_done.load(); });
}

std::size_t GpuRoute::member() const { return member_of(site_->placement.rank, *ranks_); }

}  // namespace roundel
