#include "launcher/input/tuning.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <cstdint>

#include "common/settings.hpp"
#include "common/text.hpp"
#include "launcher/errors.hpp"

namespace roundel::launcher {
namespace {

using enum Tuning::Type;

constexpr std::string_view kTwoLevels = "Roundel always reduces within hosts first, then across";
constexpr std::string_view kNoAutotune = "Roundel has no autotuner, and its defaults need none";
constexpr std::string_view kNoGloo = "Roundel never uses Gloo";

constexpr auto kTunings = std::to_array<Tuning>({
    {"--fusion-threshold-mb", "", "params.fusion_threshold_mb", "FUSION_THRESHOLD", kMebibytes,
     "Fuse tensors into batches of up to N MiB. 0 turns fusion off. Default: 128"},
    {"--cache-capacity", "", "params.cache_capacity", "CACHE_CAPACITY", kCount,
     "Cache up to N operations, so that the ranks need not negotiate them again. Default: 131072"},
    {"--start-timeout", "", "", "START_TIMEOUT", kCount,
     "Fail if the job has not started after N seconds. Default: no limit, or 120 for an elastic "
     "job"},
    {"--stall-check", "--no-stall-check", "stall_check.enabled", "STALL_CHECK_DISABLE",
     kInvertedSwitch,
     "Warn when some ranks keep the others waiting in a collective. This is the default"},
    {"--stall-check-warning-time-seconds", "", "stall_check.warning_time_seconds",
     "STALL_CHECK_TIME_SECONDS", kCount,
     "Warn about a rank that has kept the others waiting for N seconds. Default: 60"},
    {"--stall-check-shutdown-time-seconds", "", "stall_check.shutdown_time_seconds",
     "STALL_SHUTDOWN_TIME_SECONDS", kCount,
     "End the job if a rank keeps the others waiting for N seconds. Default: no limit"},
    {"--take-over", "", "", "TAKE_OVER", kChoice,
     "Which torch.distributed backends Roundel replaces with its own: none, gloo, or nccl, which "
     "means both gloo and nccl. Default: gloo"},
    {"--log-level", "", "logging.level", "LOG_LEVEL", kChoice,
     "How much Roundel logs: trace, debug, info, warning, error or fatal. Default: warning"},
    {"--log-with-timestamp,--no-log-hide-timestamp", "--log-without-timestamp,--log-hide-timestamp",
     "logging.with_timestamp", "LOG_HIDE_TIME", kInvertedSwitch,
     "Put the time in Roundel's log lines. This is the default"},
    {"--timeline-filename", "", "timeline.filename", "TIMELINE", kText,
     "Write a Chrome trace of every rank's operations to FILE"},
    {"--timeline-mark-cycles", "--no-timeline-mark-cycles", "timeline.mark_cycles",
     "TIMELINE_MARK_CYCLES", kSwitch, "Mark each round of negotiation in that trace", "",
     "TIMELINE"},
    {"--mpi-threads-disable", "--no-mpi-threads-disable", "library_options.mpi_threads_disable",
     "MPI_THREADS_DISABLE", kSwitch,
     "Initialize MPI with MPI_THREAD_SERIALIZED. Use it if UCX was built without thread support"},

    {"--cycle-time-ms", "", "params.cycle_time_ms", "CYCLE_TIME", kNumber, "",
     "Roundel has no cycle timer, and starts each operation as soon as it can"},
    {"--hierarchical-allreduce", "--no-hierarchical-allreduce", "params.hierarchical_allreduce",
     "HIERARCHICAL_ALLREDUCE", kSwitch, "", kTwoLevels},
    {"--hierarchical-allgather", "--no-hierarchical-allgather", "params.hierarchical_allgather",
     "HIERARCHICAL_ALLGATHER", kSwitch, "", kTwoLevels},
    {"--torus-allreduce", "--no-torus-allreduce", "params.torus_allreduce", "TORUS_ALLREDUCE",
     kSwitch, "", kTwoLevels},
    {"--autotune", "--no-autotune", "autotune.enabled", "AUTOTUNE", kSwitch, "", kNoAutotune,
     "AUTOTUNE"},
    {"--autotune-log-file", "", "autotune.log_file", "AUTOTUNE_LOG", kText, "", kNoAutotune,
     "AUTOTUNE"},
    {"--autotune-warmup-samples", "", "autotune.warmup_samples", "AUTOTUNE_WARMUP_SAMPLES", kCount,
     "", kNoAutotune, "AUTOTUNE"},
    {"--autotune-steps-per-sample", "", "autotune.steps_per_sample", "AUTOTUNE_STEPS_PER_SAMPLE",
     kCount, "", kNoAutotune, "AUTOTUNE"},
    {"--autotune-bayes-opt-max-samples", "", "autotune.bayes_opt_max_samples",
     "AUTOTUNE_BAYES_OPT_MAX_SAMPLES", kCount, "", kNoAutotune, "AUTOTUNE"},
    {"--autotune-gaussian-process-noise", "", "autotune.gaussian_process_noise",
     "AUTOTUNE_GAUSSIAN_PROCESS_NOISE", kFraction, "", kNoAutotune, "AUTOTUNE"},
    {"--num-nccl-streams", "", "library_options.num_nccl_streams", "NUM_NCCL_STREAMS", kCount, "",
     "Roundel runs NCCL on one stream, so that its calls cannot deadlock"},
    {"--thread-affinity", "", "library_options.thread_affinity", "THREAD_AFFINITY", kCount, "",
     "Roundel's background thread always runs on its rank's cores"},
    {"--gloo", "", "", "", kSwitch, "", kNoGloo},
    {"--gloo-timeout-seconds", "", "library_options.gloo_timeout_seconds", "GLOO_TIMEOUT_SECONDS",
     kCount, "", kNoGloo},
    {"--disable-cache", "", "", "", kSwitch, "", "the launcher keeps no cache"},
});

std::optional<double> real_number(std::string_view text) {
  double number = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (error != std::errc() || end != text.data() + text.size() || !std::isfinite(number)) return {};
  return number;
}

std::string variable_value(const Tuning& tuning, std::string_view text, std::string_view name) {
  const auto require = [&](bool holds, std::string_view expected) {
    if (!holds)
      throw BadInput(fmt::format("{} must be {}, but is {}", name, expected, cited(text)));
  };
  const double number = real_number(text).value_or(-1);
  const std::string word = lower_case(text);
  switch (tuning.type) {
    case kSwitch:
    case kInvertedSwitch:
      require(word == "true" || word == "false", "true or false");
      return (word == "true") == (tuning.type == kSwitch) ? "1" : "0";
    case kCount:
    case kMebibytes: {
      const std::int64_t count = whole_number(text).value_or(-1);
      require(count >= 0, "a whole number, 0 or more");
      return std::to_string(tuning.type == kMebibytes ? count << 20 : count);
    }
    case kNumber: require(number >= 0, "a number, 0 or more"); break;
    case kFraction: require(number >= 0 && number <= 1, "a number from 0 to 1"); break;
    case kChoice: {
      const auto words =
          std::ranges::find(setting_table(), tuning.variable, &SettingInfo::name)->choices;
      require(std::ranges::count(words, word) != 0,
              fmt::format("one of {}", fmt::join(words, ", ")));
      break;
    }
    case kText: break;
  }
  return std::string(text);
}

}  // namespace

std::span<const Tuning> tuning_table() { return kTunings; }

void Tunings::set(const Tuning& tuning, std::string_view value, std::string name) {
  std::string checked = variable_value(tuning, value, name);
  choices_[&tuning] = {std::move(checked), std::move(name)};
}

Environment Tunings::variables() const {
  const auto is_on = [this](std::string_view variable) {
    return std::any_of(choices_.begin(), choices_.end(), [&](const auto& choice) {
      return choice.first->variable == variable && choice.second.value != "0";
    });
  };
  Environment variables;
  for (const auto& [tuning, choice] : choices_) {
    if (tuning->variable.empty() || !(tuning->needs.empty() || is_on(tuning->needs))) continue;
    // Both names are set: programs read HOROVOD_*, and a ROUNDEL_* that the user had set would
    // otherwise win over the flag.
    variables[fmt::format("HOROVOD_{}", tuning->variable)] = choice.value;
    if (tuning->why_ignored.empty()) {
      variables[fmt::format("ROUNDEL_{}", tuning->variable)] = choice.value;
    }
  }
  return variables;
}

Words Tunings::notes() const {
  std::map<std::string_view, Words> by_reason;
  for (const auto& [tuning, choice] : choices_) {
    if (!tuning->why_ignored.empty()) by_reason[tuning->why_ignored].push_back(choice.name);
  }
  Words notes;
  for (const auto& [reason, names] : by_reason) {
    notes.push_back(fmt::format("{} {} no effect: {}", fmt::join(names, ", "),
                                names.size() == 1 ? "has" : "have", reason));
  }
  return notes;
}

}  // namespace roundel::launcher
