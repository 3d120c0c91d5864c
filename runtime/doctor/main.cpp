// roundel-doctor: the half of `roundel doctor` and `roundel --check-build` that links the runtime.
// The launcher starts it.
#include <dlfcn.h>
#include <fmt/format.h>
#include <fmt/ranges.h>
#include <unistd.h>

#include <array>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <string>

#include "common/environment.hpp"
#include "common/gpus.hpp"
#include "common/text.hpp"
#include "common/topology.hpp"
#include "ops/cpu/reduce.hpp"
#include "ops/mpi/mpi_transport.hpp"
#include "ops/nccl/device.hpp"
#include "runtime/api/instance.hpp"
#include "runtime/doctor/allreduce_check.hpp"
#include "runtime/startup/world.hpp"

namespace roundel::doctor {
namespace {

/// Whether the host seems to have a GPU, even if CUDA cannot use it.
bool expects_gpu(const Environment& environment) {
  return !visible_gpus(environment, count_gpu_devices()).empty();
}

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
        fmt::format("there is {}. PyTorch's CUDA wheels include NCCL", nccl.problem);
  }
  try {
    if (expects_gpu(environment)) gpu::count_devices(api);
  } catch (const CollectiveError& error) {
    facts["gpu_problem"] = error.what();
  }
}

Environment mpi_facts() {
  try {
    const MpiLibrary& library = World::get().mpi();
    return {{"mpi", library.name()},
            {"mpi_family", library.family == MpiFamily::kMpich ? "mpich" : "openmpi"},
            {"mpi_library", library.file},
            {"mpi_reason", library.reason}};
  } catch (const CollectiveError& error) {
    return {{"mpi_problem", error.what()}};
  }
}

/// What `roundel --check-build` can learn only from a program that links the runtime. It starts
/// neither MPI nor a CUDA context.
Environment all_facts(const Environment& environment) {
  Environment facts = mpi_facts();
  facts["simd"] = cpu::simd_target();
  try {
    add_gpu_facts(environment, facts);
  } catch (const CollectiveError& error) {
    facts["nccl_problem"] = error.what();
  }
  return facts;
}

int print_facts(const Environment& facts) {
  for (const auto& [name, value] : facts) fmt::print("{}={}\n", name, value);
  return 0;
}

/// One string for each rank, or for each line.
using Texts = std::vector<std::string>;

constexpr std::size_t kLargeMiB = 16;

/// Aligns rows in columns. The cells of a row are separated by tabs.
std::string tabulate(const Texts& rows) {
  std::vector<Texts> table;
  for (const std::string& row : rows) {
    const std::vector<std::string_view> cells = split(row, '\t');
    table.emplace_back(cells.begin(), cells.end());
  }
  return in_columns(table);
}

std::string describe_mpi(const LaunchInfo& launch) {
  if (!launch.offers_mpi()) return "MPI: none, since a job on one host does not need it\n";
  const MpiLibrary& library = World::get().mpi();
  const std::string transport = mpi::transport_name(*library.api);
  return fmt::format("MPI: {}{}, with MPI_THREAD_{}\nMPI library: {}\n", library.name(),
                     transport.empty() ? "" : " over " + transport,
                     mpi::allows_all_threads(*library.api) ? "MULTIPLE" : "SERIALIZED",
                     library.origin());
}

/// `roundel doctor`, as one rank runs it. Rank 0 prints where the ranks run, the results of some
/// allreduces, and the findings.
class Checkup {
 public:
  explicit Checkup(Runtime& runtime) : runtime_(runtime), placement_(runtime.placement()) {}

  /// Runs the checks on every rank together, and returns whether every sum was right.
  bool run(const Environment& environment) {
    const int device = choose_gpu(environment);
    const Texts has_gpu = gather(device == kHost ? "no" : "yes");
    const bool tries_gpus = std::count(has_gpu.begin(), has_gpu.end(), "no") == 0;
    if (tries_gpus) {
      check_allreduce(runtime_, device, sizeof(float), 1);  // this chooses NCCL or staging
    } else if (device == kHost && std::count(has_gpu.begin(), has_gpu.end(), "yes") > 0) {
      findings_.emplace_back(
          "no GPU can be used here, though other ranks have one. Leave this host out, or see "
          "whether nvidia-smi works on it");
    }
    Texts rows = gather(own_row(device, tries_gpus));
    rows.insert(rows.begin(), "rank\thost\tlocal rank\tcores\tGPU\tdata path");
    print(tabulate(rows) + "\n");
    print(describe_mpi(LaunchInfo::of(environment)));

    bool is_right = report_allreduces("CPU", kHost);
    if (tries_gpus) is_right = report_allreduces("GPU", device) && is_right;
    if (placement_.size == 1) print("With one rank that is only a copy in memory; try -np 2.\n");
    report_findings();
    return is_right;
  }

 private:
  void print(const std::string& text) const {
    if (placement_.rank != 0) return;
    std::fputs(text.c_str(), stdout);
    std::fflush(stdout);
  }

  /// Allgathers one string from each rank.
  Texts gather(std::string text) {
    Request request;
    request.kind = Kind::kAllgather;
    request.operands.push_back(
        {{text.data(), DType::kUInt8, {static_cast<std::int64_t>(text.size())}, {1}}, {}, {}});
    const Work work = runtime_.submit(std::move(request), Then::kWait);
    work.wait();
    path_ = work.worker->path();
    Texts texts;
    const auto* next = reinterpret_cast<const char*>(work.operation->result.data.get());
    for (const std::int64_t size : work.operation->result.rows_from) {
      texts.emplace_back(next, next + size);
      next += size;
    }
    return texts;
  }

  int choose_gpu(const Environment& environment) {
    try {
      return runtime_.binding().choose();
    } catch (const CollectiveError& error) {
      if (expects_gpu(environment)) findings_.emplace_back(error.what());
      return kHost;
    }
  }

  [[nodiscard]] std::string own_row(int device, bool tries_gpus) const {
    const Cpus cpus = own_cpus();
    std::string gpu = "none";
    if (device != kHost) {
      const gpu::DeviceInfo info = gpu::Device(gpu::load_api(), device).info();
      gpu = fmt::format("cuda:{} {} at {}", device, info.name, info.bus_id);
    }
    std::string path(path_);
    if (tries_gpus && placement_.size > 1) {
      path = runtime_.uses_nccl() ? "NCCL; for the CPU, " + path : "staged through " + path;
    }
    return fmt::format("{}\t{}\t{}\t{} (CPU {})\t{}\t{}", placement_.rank, own_host_name(),
                       placement_.local_rank, Topology::load().cores_of(cpus).size(),
                       ranges_text(cpus), gpu, path);
  }

  bool report_allreduces(std::string_view memory, int device) {
    const AllreduceCheck small = check_allreduce(runtime_, device, sizeof(float), 101);
    const AllreduceCheck large = check_allreduce(runtime_, device, kLargeMiB << 20, 5);
    if (!small.is_right || !large.is_right) {
      findings_.push_back(fmt::format(
          "the sums on the {} are wrong, so do not train here. Test the host's memory and network, "
          "and try {}",
          memory, device == kHost ? "ROUNDEL_SHARED_MEMORY=0" : "NCCL_P2P_DISABLE=1"));
    }
    const Texts results = gather(small.is_right && large.is_right ? "right" : "wrong");
    const bool is_right = std::count(results.begin(), results.end(), "wrong") == 0;
    print(
        fmt::format("Allreduce on the {}: sums {}; latency {:.1f} us for 4 B; bandwidth {:.2f} "
                    "GB/s for {} MiB\n",
                    memory, is_right ? "correct" : "WRONG", small.seconds * 1e6,
                    static_cast<double>(kLargeMiB << 20) / large.seconds / 1e9, kLargeMiB));
    return is_right;
  }

  void report_findings() {
    const Texts own = gather(fmt::format("{}", fmt::join(findings_, "\n")));
    RanksByValue merged;
    for (std::size_t rank = 0; rank < own.size(); ++rank) {
      for (const std::string_view finding : split(own[rank], '\n')) {
        if (!finding.empty()) merged[std::string(finding)].merge(RankSet(static_cast<int>(rank)));
      }
    }
    // Rank 0's warnings already cover the whole job.
    Texts lines = runtime_.log().warnings();
    for (const auto& [finding, ranks] : merged) lines.push_back(ranks.describe() + ": " + finding);
    print(lines.empty() ? "\nNo findings.\n"
                        : fmt::format("\nFindings:\n- {}\n", fmt::join(lines, "\n- ")));
  }

  Runtime& runtime_;
  Placement placement_;
  std::string_view path_;  // as of the last gather()
  Texts findings_;
};

int run_command(const std::vector<std::string>& arguments) {
  constexpr std::string_view kNccl = "--nccl=";
  const Environment environment = current_environment();
  for (const std::string& argument : arguments) {
    if (argument == "--facts") return print_facts(all_facts(environment));
    if (argument == "--mpi-facts") return print_facts(mpi_facts());
    if (!argument.starts_with(kNccl))
      throw UsageError("this program is not meant to be started directly; run `roundel doctor`");
    // Load NCCL as importing PyTorch would. If that fails, the runtime's own search says why.
    dlopen(argument.c_str() + kNccl.size(), RTLD_NOW);
  }
  // The warnings are printed later, as findings.
  if (!environment.contains("HOROVOD_LOG_LEVEL")) {
    setenv("ROUNDEL_LOG_LEVEL", "error", 0);  // NOLINT(concurrency-mt-unsafe): one thread so far
  }
  instance::start();
  return Checkup(*instance::get()).run(environment) ? 0 : 1;
}

}  // namespace
}  // namespace roundel::doctor

int main(int count, char** arguments) {
  try {
    return roundel::doctor::run_command({arguments + 1, arguments + count});
  } catch (const std::exception& error) {
    std::fprintf(stderr, "roundel doctor: %s\n", error.what());
    return 1;
  }
}
