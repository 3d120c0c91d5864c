#include "common/settings.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <charconv>
#include <optional>

#include "common/text.hpp"

namespace roundel {
namespace {

using Type = SettingInfo::Type;

constexpr std::size_t kGiB = std::size_t{1} << 30;
constexpr std::string_view kPrefix = "ROUNDEL_";

constexpr std::size_t kMostSeconds = 2'000'000'000;

/// ROUNDEL_* variables that the launcher sets for the program. They are not settings of the
/// runtime.
constexpr std::array<std::string_view, 4> kOtherVariables{"STATE_DIR", "RESTART_COUNT", "TRIAL",
                                                          "TRIAL_SUBFOLDER"};

constexpr std::array<SettingInfo, 26> kTable{{
    {"FUSION_THRESHOLD", &Settings::fusion_threshold, Type::kSize, "128M", 0, 1024 * kGiB, true,
     "The largest batch, in bytes, into which tensors are fused for one collective. 0 turns fusion "
     "off."},
    {"CACHE_CAPACITY", &Settings::cache_capacity, Type::kCount, "131072", 0, 1 << 20, true,
     "How many operations each process set caches, so that the ranks need not negotiate them "
     "again. Each takes about 280 bytes, and their names and shapes at most 16 MiB in all. 0 turns "
     "the cache off."},
    {"BUCKET_SIZE", &Settings::bucket_size, Type::kSize, "16M", 1, 1024 * kGiB, true,
     "Bytes of gradients that DistributedOptimizer collects before it starts to reduce them."},
    {"REPLICA_CHECK_STEPS", &Settings::replica_check_steps, Type::kCount, "256", 0, 1 << 30, true,
     "DistributedOptimizer checks that all ranks have the same weights at least once in this many "
     "steps. 0 turns the check off."},
    {"SHARED_MEMORY", &Settings::shared_memory, Type::kSwitch, "1", 0, 1, true,
     "Use shared memory among the ranks of a host. 0 sends everything through MPI or, in a job "
     "without MPI, through Unix sockets."},
    {"SHM_CHUNK_SIZE", &Settings::shm_chunk_size, Type::kSize, "128K", 64, kGiB, true,
     "Bytes that a rank moves through shared memory at a time. Each rank reserves three times this "
     "much."},
    {"MPI_CHUNK_SIZE", &Settings::mpi_chunk_size, Type::kSize, "4M", 64, kGiB, true,
     "Bytes that a rank has in flight through MPI in each direction."},
    {"GPU_PATH", &Settings::gpu_path, Type::kChoice, "auto", 0, kGpuPaths.size() - 1, true,
     "How GPU tensors are sent. nccl uses NCCL, and fails if it cannot. host copies them through "
     "host memory. auto uses NCCL where it can, and host memory otherwise.",
     kGpuPaths},
    {"GPU_BUFFER_SIZE", &Settings::gpu_buffer_size, Type::kSize, "64M", 64, 1024 * kGiB, true,
     "Bytes of the fusion buffer on each GPU. A tensor of this size or more is not fused with "
     "others."},
    {"NCCL_RING", &Settings::nccl_ring, Type::kSwitch, "0", 0, 1, true,
     "Make NCCL use its ring algorithm, in the whole process. With 0, NCCL chooses an algorithm "
     "for each call."},
    {"NCCL_HALF_SUMS", &Settings::nccl_half_sums, Type::kSwitch, "0", 0, 1, true,
     "Let NCCL sum float16 and bfloat16 in their own precision, as DDP does, which rounds once for "
     "each rank. With 0, sums are accumulated in float32."},
    {"DEADLOCK_SECONDS", &Settings::deadlock_seconds, Type::kCount, "10", 0, kMostSeconds, true,
     "Seconds for which ranks may be deadlocked, waiting for each other, before every rank raises "
     "an error. 0 lets them wait for ever."},
    {"UNRESPONSIVE_SECONDS", &Settings::unresponsive_seconds, Type::kCount, "60", 0, kMostSeconds,
     true,
     "Seconds for which a frozen or unreachable rank may be silent before the others raise an "
     "error. With 0 it is only reported."},
    {"STALL_CHECK_TIME_SECONDS", &Settings::stall_check_seconds, Type::kCount, "60", 0,
     kMostSeconds, true,
     "Seconds for which a rank may keep the others waiting before a warning names it. The warning "
     "repeats at the same interval."},
    {"STALL_SHUTDOWN_TIME_SECONDS", &Settings::stall_shutdown_seconds, Type::kCount, "0", 0,
     kMostSeconds, true,
     "Seconds for which a rank may keep the others waiting before every rank raises an error. 0 "
     "means no limit."},
    {"STALL_CHECK_DISABLE", &Settings::stall_check_disable, Type::kSwitch, "0", 0, 1, true,
     "Turn off both the warning and the time limit for a rank that keeps the others waiting."},
    {"GRACE_SECONDS", &Settings::grace_seconds, Type::kCount, "10", 0, 86400, false,
     "Seconds that a rank gets to finish its work, such as saving a checkpoint, after the job "
     "fails or receives SIGTERM."},
    {"START_TIMEOUT", &Settings::start_timeout, Type::kCount, "0", 0, 1000000, false,
     "Fail if the job has not started after this many seconds. With 0, a slow start is only "
     "reported."},
    {"MPI_THREADS_DISABLE", &Settings::mpi_threads_disable, Type::kSwitch, "0", 0, 1, false,
     "Initialize MPI with MPI_THREAD_SERIALIZED. Use it if UCX was built without thread support."},
    {"MPI_LIBRARY",
     nullptr,
     Type::kPath,
     "",
     0,
     0,
     false,
     "The MPI library to load, in place of the one that matches the launcher.",
     {},
     &Settings::mpi_library},
    {"TAKE_OVER", &Settings::take_over, Type::kChoice, "gloo", 0, kTakeOvers.size() - 1, false,
     "Which torch.distributed backends Roundel replaces with its own under `roundel run`: none, "
     "gloo, or nccl, which means both gloo and nccl.",
     kTakeOvers},
    {"LOG_LEVEL", &Settings::log_level, Type::kChoice, "warning", 0, kLogLevels.size() - 1, false,
     "How much Roundel logs to standard error: trace, debug, info, warning, error or fatal.",
     kLogLevels},
    {"LOG_HIDE_TIME", &Settings::log_hide_time, Type::kSwitch, "0", 0, 1, false,
     "Leave the time out of log lines."},
    {"REPORT",
     nullptr,
     Type::kPath,
     "",
     0,
     0,
     true,
     "Write a page, FILE.html, that shows where the time of each step goes. Its data is saved in "
     "FILE.json.",
     {},
     &Settings::report},
    {"TIMELINE",
     nullptr,
     Type::kPath,
     "",
     0,
     0,
     false,
     "Write a Chrome trace of every rank's operations to this file. With DYNAMIC, tracing waits "
     "until the program calls start_timeline().",
     {},
     &Settings::timeline},
    {"TIMELINE_MARK_CYCLES", &Settings::timeline_mark_cycles, Type::kSwitch, "0", 0, 1, false,
     "Mark each round of negotiation in the timeline."},
}};

std::string trimmed_lower_case(std::string_view text) { return lower_case(trimmed(text)); }

std::optional<std::size_t> parse_number(std::string_view text, bool allow_unit) {
  std::size_t number = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (error != std::errc()) return std::nullopt;
  const std::string unit = trimmed_lower_case({end, text.data() + text.size()});
  if (unit.empty()) return number;
  const std::size_t power = std::string_view("kmg").find(unit[0]);
  const std::string suffix = unit.substr(1);
  if (!allow_unit || power == std::string_view::npos ||
      !(suffix.empty() || suffix == "b" || suffix == "ib")) {
    return std::nullopt;
  }
  const std::size_t shift = 10 * (power + 1);
  if (number > (SIZE_MAX >> shift)) return std::nullopt;
  return number << shift;
}

std::optional<std::size_t> parse(const SettingInfo& setting, std::string_view text) {
  const Type type = setting.type;
  if (type == Type::kSize || type == Type::kCount) return parse_number(text, type == Type::kSize);
  if (type == Type::kChoice) {
    return std::find(setting.choices.begin(), setting.choices.end(), text) -
           setting.choices.begin();
  }
  if (text == "1" || text == "true" || text == "on" || text == "yes") return 1;
  if (text == "0" || text == "false" || text == "off" || text == "no") return 0;
  return std::nullopt;
}

std::string expectation(const SettingInfo& setting) {
  switch (setting.type) {
    case Type::kSize:
      return fmt::format("a size from {} bytes to {}G, such as 65536 or 64K", setting.least,
                         setting.most / kGiB);
    case Type::kCount:
      return fmt::format("a whole number from {} to {}", setting.least, setting.most);
    case Type::kChoice: return fmt::format("one of {}", fmt::join(setting.choices, ", "));
    default: return "0 or 1";
  }
}

void read_one(const SettingInfo& setting, const Environment& environment, Settings& settings) {
  if (setting.type != Type::kPath) {
    settings.*setting.field = parse(setting, trimmed_lower_case(setting.fallback)).value_or(0);
  }
  for (const std::string_view prefix : {kPrefix, std::string_view("HOROVOD_")}) {
    const auto variable = environment.find(fmt::format("{}{}", prefix, setting.name));
    if (variable == environment.end()) continue;
    const std::string text = trimmed_lower_case(variable->second);
    if (text.empty()) continue;
    if (setting.type == Type::kPath) {
      settings.*setting.path = variable->second;
      return;
    }
    const std::optional<std::size_t> value = parse(setting, text);
    if (value && *value >= setting.least && *value <= setting.most) {
      settings.*setting.field = *value;
    } else {
      settings.errors.push_back(fmt::format("{}='{}', which must be {}", variable->first,
                                            variable->second, expectation(setting)));
    }
    return;
  }
}

}  // namespace

std::span<const SettingInfo> setting_table() { return kTable; }

Settings Settings::read(const Environment& environment) {
  Settings settings;
  for (const SettingInfo& setting : kTable) read_one(setting, environment, settings);
  if (const auto theirs = environment.find("NCCL_ALGO"); settings.nccl_ring != 0 &&
                                                         theirs != environment.end() &&
                                                         lower_case(theirs->second) != "ring") {
    settings.warnings.push_back(fmt::format(
        "ROUNDEL_NCCL_RING has no effect, since NCCL_ALGO is set, to '{}'. Unset one of the two",
        theirs->second));
  }
  for (const auto& variable : environment) {
    const std::string_view name = variable.first;
    const auto is_this = [&](const SettingInfo& setting) {
      return name.substr(kPrefix.size()) == setting.name;
    };
    if (name.starts_with(kPrefix) && std::none_of(kTable.begin(), kTable.end(), is_this) &&
        std::ranges::count(kOtherVariables, name.substr(kPrefix.size())) == 0) {
      settings.warnings.push_back(fmt::format(
          "{} is not a setting, and is ignored. Check its spelling, or unset it", name));
    }
  }
  return settings;
}

}  // namespace roundel
