#include "launcher/input/command_line.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "common/settings.hpp"
#include "common/text.hpp"
#include "launcher/errors.hpp"
#include "launcher/input/config_file.hpp"
#include "launcher/input/flags.hpp"
#include "launcher/input/text_file.hpp"

namespace roundel::launcher {
namespace {

void apply_host_flags(const GivenFlags& given, Options& options) {
  if (given.host_list) options.hosts = parse_host_flag(*given.host_list);
  if (const auto& file = given.host_file)
    options.hosts = parse_host_file(read_text_file(*file, "host file"), *file);
  if (given.is_standalone && options.host_count > 1)
    throw BadInput(
        "--standalone is for one host, but --nnodes asks for more; remove one of the two");
  if (given.is_standalone) options.host_count = 1;
  if (!given.ranks_per_host) return;
  options.slots_per_host = given.ranks_per_host;
  for (Host& host : options.hosts) {
    if (host.slots && host.slots < given.ranks_per_host) {
      throw BadInput(
          fmt::format("--nproc-per-node is {}, but {} has {}. Lower --nproc-per-node, or give that "
                      "host more slots",
                      *given.ranks_per_host, host.name, counted(*host.slots, "slot")));
    }
    host.slots.reset();
  }
}

/// Applies the config file, and then the flags that override it.
void apply_config_and_tunings(const GivenFlags& given, Options& options) {
  using Choice = Options::LauncherChoice;
  Config config;
  if (const auto& file = given.config_file)
    config = parse_config(read_text_file(*file, "config file"), *file);
  for (const GivenTuning& one : given.tunings) config.tunings.set(*one.tuning, one.value, one.name);
  options.variables.merge(config.tunings.variables());
  std::ranges::copy(config.tunings.notes(), std::back_inserter(options.notes));
  if (config.controller == Controller::kGloo) {
    options.notes.emplace_back("controller: gloo has no effect: Roundel never uses Gloo");
  }
  if (given.wants_mpirun || config.controller == Controller::kMpi)
    options.launcher_choice = Choice::kMpirun;
  if (given.wants_jsrun) options.launcher_choice = Choice::kJsrun;
  if (given.wants_no_mpi) options.launcher_choice = Choice::kNoMpi;
}

/// The launcher and the ranks both need the grace period, which comes from the flag or else from
/// the environment.
void apply_grace_period(const GivenFlags& given, Options& options) {
  if (given.grace_seconds)
    options.variables["ROUNDEL_GRACE_SECONDS"] = std::to_string(*given.grace_seconds);
  Environment environment = options.variables;
  environment.merge(current_environment());
  std::erase_if(environment,
                [](const auto& one) { return !one.first.ends_with("_GRACE_SECONDS"); });
  const Settings settings = Settings::read(environment);
  if (!settings.errors.empty()) throw BadInput("bad setting: " + settings.errors.front());
  options.grace_seconds = static_cast<int>(settings.grace_seconds);
}

void apply_elastic_flags(const GivenFlags& given, Options& options) {
  Recovery& recovery = options.recovery;
  const auto require_order = [](const char* lower_name, std::optional<int> lower,
                                const char* upper_name, std::optional<int> upper) {
    if (!lower || !upper || *lower <= *upper) return;
    throw BadInput(fmt::format("{} is {}, but must not be more than {}, which is {}", lower_name,
                               *lower, upper_name, *upper));
  };
  require_order("--min-np", recovery.min_ranks, "--max-np", recovery.max_ranks);
  require_order("--min-np", recovery.min_ranks, "-np", options.ranks);
  require_order("-np", options.ranks, "--max-np", recovery.max_ranks);
  if (const std::vector<int>& range = given.cooldown; !range.empty()) {
    require_order("the first value of --blacklist-cooldown-range", range[0], "the second",
                  range[1]);
    recovery.cooldown = {range[0], range[1]};
  }
  if (options.is_elastic()) return;
  if (recovery.cooldown || recovery.timeout_seconds ||
      (recovery.reset_limit && !recovery.max_restarts)) {
    options.notes.emplace_back(
        "the elastic flags have no effect without --min-np or --host-discovery-script");
  }
}

void add_network_variables(Options& options) {
  if (options.tcp) options.variables["NCCL_IB_DISABLE"] = "1";
  if (options.interfaces.empty()) return;
  for (const char* name : {"NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME"}) {
    options.variables[name] = fmt::format("{}", fmt::join(options.interfaces, ","));
  }
}

}  // namespace

Options parse_options(std::string_view name, const Words& arguments) {
  const GivenFlags given = parse_flags(name, arguments);
  Options options = given.options;
  apply_host_flags(given, options);
  apply_config_and_tunings(given, options);
  apply_grace_period(given, options);
  apply_elastic_flags(given, options);
  add_network_variables(options);
  return options;
}

}  // namespace roundel::launcher
