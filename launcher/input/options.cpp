#include "launcher/input/options.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <CLI/CLI.hpp>
#include <algorithm>
#include <array>
#include <climits>

#include "common/cpus.hpp"
#include "common/settings.hpp"
#include "common/text.hpp"
#include "launcher/errors.hpp"
#include "launcher/input/config_file.hpp"
#include "launcher/input/spelling.hpp"
#include "launcher/input/text_file.hpp"

namespace roundel::launcher {
namespace {

int parse_count(std::string_view text, int least, int most) {
  const std::optional<int> count = whole_number(trimmed(text));
  if (!count || *count < least || *count > most) {
    throw BadInput(fmt::format("{} is not a whole number from {} to {}", cited(text), least, most));
  }
  return *count;
}

constexpr const char* kTorchrunGroup = "As in torchrun";
constexpr std::array kIdleTorchrunFlags{
    "--rdzv-backend", "--rdzv-endpoint",     "--rdzv-id",      "--rdzv-conf", "--local-addr",
    "--role",         "--monitor-interval",  "--start-method", "--log-dir",   "--redirects",
    "--tee",          "--local-ranks-filter"};

/// Returns nothing for a rank on each GPU, which is the default.
std::optional<int> parse_ranks_per_host(std::string_view text) {
  if (text == "gpu" || text == "auto") return std::nullopt;
  return text == "cpu" ? static_cast<int>(own_cpus().size())
                       : parse_count(text, 1, kMostRanksOnHost);
}

int parse_host_count(std::string_view text) {
  const std::vector<std::string_view> limits = split(text, ':');
  if (limits.size() > 2 || limits.front() != limits.back())
    throw BadInput("for hosts that come and go, use --min-np and --max-np");
  return parse_count(limits.front(), 1, kMostRanks);
}

double parse_seconds(const std::string& text) {
  double seconds = 0;
  if (CLI::detail::lexical_cast(text, seconds) && seconds >= 0 && seconds <= 86400) return seconds;
  throw BadInput(cited(text) + " is not a number of seconds from 0 to 86400");
}

std::string not_empty(std::string text) {
  if (text.empty()) throw BadInput("the name is empty");
  return text;
}

std::string purpose_of(std::string_view subcommand) {
  if (subcommand == "doctor")
    return "Show where ranks land, test their allreduce, and list problems.";
  if (subcommand == "scale") return "Time a few steps of each setting, and recommend one.";
  if (subcommand == "sweep") return "Run independent trials on every GPU, or on every core.";
  return "Start a command on every GPU of this host, the hosts named, or the batch job.";
}

std::vector<int> parse_gpus(std::string_view text) {
  const std::optional<std::vector<int>> gpus = parse_ranges(text, 255);
  if (!gpus) throw BadInput(cited(text) + " is no list of GPUs, such as 0,2 or 0-3");
  if (std::set(gpus->begin(), gpus->end()).size() < gpus->size()) {
    throw BadInput(cited(text) + " repeats a GPU; to share one, raise -np");
  }
  return *gpus;
}

/// Refuses text that would need quoting: MPI launchers pass it on to ssh and to their daemons as
/// shell text.
std::string plain_word(std::string_view text) {
  const std::string path(text.substr(text.starts_with("~/") ? 1 : 0));
  if (join_shell_words({&path, 1}) != path || text.starts_with('-')) {
    throw BadInput(cited(text) + " has a character that MPI's launchers cannot pass on");
  }
  return std::string(text);
}

/// A format for --help that leaves out which flags exclude which.
class BriefHelp final : public CLI::Formatter {
 public:
  std::string make_option_opts(const CLI::Option* option) const override {
    return option->get_items_expected_min() == 0 ? "" : " " + option->get_type_name();
  }
};

/// Declares the flags to CLI11, and fills in Options as it finds them.
class FlagParser {
 public:
  explicit FlagParser(std::string_view name)
      : app_(purpose_of(name), fmt::format("roundel {}", name)) {
    app_.formatter(std::make_shared<BriefHelp>());
    app_.get_formatter()->label("OPTIONS", name == "doctor" ? "FLAGS" : "FLAGS] [COMMAND...");
    app_.get_formatter()->column_width(34);
    app_.set_version_flag("-v,--version", ROUNDEL_VERSION, "Print the version");
    if (name == "scale") declare_scale();
    if (name == "sweep") declare_sweep();
    const bool is_one_job = name == "run" || name == "doctor";
    declare_placement(is_one_job);
    declare_launch();
    if (name != "doctor") declare_script();
    if (!is_one_job) return;
    declare_recovery();
    declare_torchrun();
    declare_output();
    for (const Tuning& tuning : tuning_table()) declare(tuning);
    app_.footer("Every other flag of horovodrun is accepted, and says that it has no effect.");
  }

  Options parse(const Words& arguments) && {
    CommandLine line = respell(arguments, spellings());
    options_.command = std::move(line.command);
    std::reverse(line.flags.begin(), line.flags.end());  // as CLI11 wants them
    try {
      app_.parse(line.flags);
    } catch (const CLI::CallForHelp&) {
      options_.reply = app_.help();
    } catch (const CLI::CallForVersion&) {
      options_.reply = ROUNDEL_VERSION "\n";
    } catch (const CLI::Error& error) {
      throw BadInput(error.what());
    }
    finish();
    return std::move(options_);
  }

 private:
  /// Declares a flag that takes a value. If it is repeated the last wins, as in horovodrun, unless
  /// the caller changes the option that this returns.
  CLI::Option* value(const std::string& names, const std::string& type, const std::string& help,
                     std::function<void(const std::string&)> take) {
    const auto take_all = [take = std::move(take), names](const CLI::results_t& texts) {
      try {
        for (const std::string& text : texts) take(text);
      } catch (const BadInput& error) {
        throw BadInput(fmt::format("{}: {}", split(names, ',').back(), error.what()));
      }
      return true;
    };
    return app_.add_option(names, take_all, help)->type_name(type)->group(group_)->take_last();
  }

  CLI::Option* flag(const std::string& names, const std::string& help, bool& target) {
    return app_.add_flag(names, target, help)->group(group_);
  }

  void count(const char* names, const char* type, const char* help, int least, int most,
             auto& target) {
    value(names, type, help, [=, &target](auto& text) { target = parse_count(text, least, most); });
  }

  void name(const char* names, const char* type, const char* help, auto& target) {
    value(names, type, help, [&target](auto& text) { target = not_empty(text); });
  }

  void declare_grid() {
    value("--vary", "NAME=A,B", "Add --NAME A, or put A for {NAME}. Several make a grid",
          [this](auto& text) { add_variation(options_.experiments.grid, text); })
        ->take_all();
  }

  void declare_scale() {
    group_ = "Settings";
    Experiments& scale = options_.experiments;
    value("-n,--num-proc", "LIST", "Or -np. By default 1,2,4 and so on, up to every GPU",
          [&](auto& text) {
            std::set<int> counts;
            for (const auto piece : split(text, ','))
              counts.insert(parse_count(piece, 1, kMostRanks));
            scale.rank_counts.assign(counts.begin(), counts.end());
          });
    declare_grid();
    count("--steps", "N", "Time at least this many, for at least a second (20)", 1, 1'000'000,
          scale.steps);
    count("--timeout", "SECONDS", "Give up on a setting after this long (600)", 1, INT_MAX,
          scale.timeout_seconds);
    name("--report", "FILE.html", "The page with the plots (scale.html)", options_.report);
  }

  void declare_sweep() {
    group_ = "Trials";
    Experiments& sweep = options_.experiments;
    declare_grid();
    name("--file", "FILE", "A line of arguments for each trial", sweep.trial_file);
    count("-n,--num-proc", "N", "Or -np. Ranks for each trial (1)", 1, kMostRanksOnHost,
          sweep.ranks_per_trial);
    count("--per-gpu", "N", "Trials that share a GPU (1)", 1, 64, sweep.trials_per_gpu);
    value("--stagger", "SECONDS", "Least time between two starts",
          [&](auto& text) { sweep.stagger_seconds = parse_seconds(text); });
    value("--metric", "NAME", "Take the last number that a trial prints after NAME",
          [&](auto& text) { sweep.metrics.push_back(not_empty(text)); })
        ->take_all();
    name("--dir", "DIR", "For the logs, the results and what has finished", sweep.folder);
    flag("--retry-failed", "When resuming, run the trials that failed again", sweep.retries_failed);
    value("--if-changed", "keep|rerun", "What to do with trials that ran before the script changed",
          [&](auto& text) {
            using enum Experiments::IfChanged;
            if (text != "keep" && text != "rerun")
              throw BadInput(cited(text) + " is not keep or rerun");
            sweep.if_changed = text == "keep" ? kKeep : kRerun;
          });
  }

  void declare_placement(bool is_one_job) {
    group_ = "Ranks and hosts";
    if (is_one_job) {
      count("-n,--num-proc", "N", "Or -np. By default one for each GPU, or NUMA node", 1,
            kMostRanks, options_.ranks);
    }
    auto* hosts = value("-H,--hosts", "LIST", "Such as a:4,b:4 or n[01-08]",
                        [this](auto& text) { host_list_ = text; });
    auto* file = value("--hostfile", "FILE", "A line for each: host, host:4 or host slots=4",
                       [this](auto& text) { host_file_ = text; });
    file->excludes(hosts);
    if (is_one_job) {
      value("--host-discovery-script", "COMMAND", "Prints the hosts. It is run every second",
            [this](auto& text) { options_.discovery_script = text; })
          ->excludes(hosts, file);
    }
    count("--slots-per-host", "N", "For hosts that come without a count", 1, kMostRanksOnHost,
          options_.slots_per_host);
    value("--gpus", "LIST", "Which of each host's visible GPUs to use, such as 0,2",
          [this](auto& text) { options_.gpus = parse_gpus(text); });
  }

  void declare_launch() {
    group_ = "Launching";
    flag("--dry-run", "Print the placement and the command, and start nothing", options_.dry_run);
    flag("--verbose", "Print those too, and all that the launcher says", options_.verbose);
    auto* mpi =
        flag("--mpi", "Use mpirun, even on one host, or where there is srun", wants_mpirun_);
    auto* jsrun = flag("--jsrun", "Use jsrun", wants_jsrun_)->excludes(mpi);
    auto* no_mpi =
        flag("--no-mpi", "Start a job on one host without MPI, whatever its command", wants_no_mpi_)
            ->excludes(mpi, jsrun);
    value("--mpi-args", "TEXT", "More arguments for mpirun", [this](auto& text) {
      options_.mpi_arguments = split_shell_words(text);
    })->excludes(no_mpi);
    value("--binding-args", "TEXT", "Arguments that take over the binding of ranks to cores",
          [this](auto& text) { options_.binding_arguments = split_shell_words(text); })
        ->excludes(no_mpi);
    value("-p,--ssh-port", "N", "Passed to ssh as -p", [this](auto& text) {
      options_.ssh_arguments.insert(options_.ssh_arguments.end(),
                                    {"-p", std::to_string(parse_count(text, 1, 65535))});
    });
    value("-i,--ssh-identity-file", "FILE", "Passed to ssh as -i", [this](auto& text) {
      options_.ssh_arguments.insert(options_.ssh_arguments.end(), {"-i", plain_word(text)});
    });
    value("--network-interface,--network-interfaces", "LIST", "Such as ib0,eth0",
          [this](auto& text) {
            for (const auto name : split(text, ',')) {
              options_.interfaces.push_back(plain_word(trimmed(name)));
            }
          })
        ->take_all();
    flag("--tcp", "Keep NCCL and Spectrum MPI off InfiniBand", options_.tcp);
    count("--control-port", "N", "Where ranks on other hosts reach this command", 1, 65535,
          options_.control_port);
    count("--grace-period", "SECONDS", "To save in, after a failure or a signal (10)", 0, 86400,
          grace_seconds_);
  }

  void declare_recovery() {
    group_ = "Restarts";
    Recovery& recovery = options_.recovery;
    count("--max-restarts", "N", "Start the job again after a failure, up to N times", 0, INT_MAX,
          recovery.max_restarts);
    name("--state-dir", "DIR", "Where commit() writes, and a job resumes from",
         recovery.state_folder);
    count("--min-num-proc,--min-np", "N", "Go on without lost hosts, with N ranks or more", 1,
          kMostRanks, recovery.min_ranks);
    count("--max-num-proc,--max-np", "N", "Use new hosts, up to N ranks", 1, kMostRanks,
          recovery.max_ranks);
    count("--reset-limit", "N", "Most restarts, for failures and changes of hosts together", 0,
          INT_MAX, recovery.reset_limit);
    count("--elastic-timeout", "SECONDS", "How long to wait for enough hosts (600)", 0, INT_MAX,
          recovery.timeout_seconds);
    value("--blacklist-cooldown-range", "SECONDS", "Least and most time to leave a failed host out",
          [this](auto& text) { cooldown_.push_back(parse_count(text, 1, 3600)); })
        ->expected(2);
  }

  void declare_script() {
    group_ = kTorchrunGroup;
    flag("-m,--module", "The command is a Python module", options_.is_module)
        ->excludes(flag("--no-python", "Put no Python before a .py file", options_.has_no_python));
  }

  void declare_torchrun() {
    group_ = kTorchrunGroup;
    value("--nproc-per-node", "N|gpu|cpu", "Ranks on each host", [this](auto& text) {
      ranks_per_host_ = parse_ranks_per_host(text);
    })->excludes("--num-proc", "--slots-per-host");
    value("--nnodes", "N", "Use the first N hosts", [this](auto& text) {
      options_.host_count = parse_host_count(text);
    })->excludes("--host-discovery-script");
    flag("--standalone", "Use one host", is_standalone_)->excludes("--host-discovery-script");
    value("--master-addr", "HOST", "Sets MASTER_ADDR",
          [this](auto& text) { master_["MASTER_ADDR"] = not_empty(text); });
    value("--master-port", "N", "Sets MASTER_PORT", [this](auto& text) {
      if (text != "0") master_["MASTER_PORT"] = std::to_string(parse_count(text, 1, 65535));
    });
    group_ = "";
    value("--node-rank", "0", "", [](auto& text) {
      if (text == "0") return;
      throw BadInput("`roundel run` is started once, and starts the ranks on every host");
    });
    for (const std::string name : kIdleTorchrunFlags) {
      value(name, "TEXT", "", [this, name](auto& /*text*/) {
        options_.notes.push_back(name + " is torchrun's, and has no effect");
      });
    }
  }

  void declare_output() {
    group_ = "Output and settings";
    value("--output-filename", "DIR", "Also write DIR/rank.N/stdout and stderr",
          [this](auto& text) { options_.output_folder = text; });
    name("--report", "FILE.html", "Find out where the time of each step goes", options_.report);
    flag("--prefix-output-with-timestamp", "Or -prefix-timestamp", options_.timestamps);
    auto* check =
        flag("--check-build", "Or -cb. List what this installation supports", options_.check_build);
    flag("--json", "The same as JSON", options_.json)->needs(check);
    value("--config-file", "FILE", "horovodrun's YAML file. Flags win over it",
          [this](auto& text) { config_file_ = text; });
  }

  void declare(const Tuning& tuning) {
    const std::string group = tuning.why_ignored.empty() ? group_ : "";  // "" hides it from --help
    const auto add = [&](std::string_view names, std::string_view state) {
      const auto take = [=, this, &tuning](const CLI::results_t& texts) {
        given_.push_back({&tuning, tuning.is_switch() ? std::string(state) : texts.back(),
                          std::string(split(names, ',').front())});
        return true;
      };
      CLI::Option* option = app_.add_option(std::string(names), take, std::string(tuning.help));
      return option->expected(tuning.is_switch() ? 0 : 1)
          ->type_name("VALUE")
          ->group(group)
          ->take_last();
    };
    CLI::Option* on = add(tuning.flags, "true");
    if (!tuning.off_flags.empty()) add(tuning.off_flags, "false")->excludes(on)->description("");
  }

  [[nodiscard]] std::vector<FlagSpelling> spellings() const {
    std::vector<FlagSpelling> flags;
    for (const CLI::Option* option : app_.get_options()) {
      FlagSpelling& flag = flags.emplace_back(FlagSpelling{{}, option->get_items_expected_min()});
      // torchrun's flags have none, which keeps horovodrun's abbreviations unambiguous.
      const std::string long_name = "--" + option->get_single_name();
      flag.has_abbreviations = option->get_group() != kTorchrunGroup &&
                               long_name != "--node-rank" &&
                               std::ranges::count(kIdleTorchrunFlags, long_name) == 0;
      for (const std::string& name : option->get_snames()) flag.names.push_back("-" + name);
      for (const std::string& name : option->get_lnames()) flag.names.push_back("--" + name);
    }
    return flags;
  }

  void finish() {
    if (host_list_) options_.hosts = parse_host_flag(*host_list_);
    if (host_file_) {
      options_.hosts = parse_host_file(read_text_file(*host_file_, "host file"), *host_file_);
    }
    Config config;
    if (config_file_) {
      config = parse_config(read_text_file(*config_file_, "config file"), *config_file_);
    }
    for (Given& one : given_) config.tunings.set(*one.tuning, one.value, std::move(one.name));
    options_.variables = config.tunings.variables();
    std::ranges::copy(config.tunings.notes(), std::back_inserter(options_.notes));
    finish_torchrun();
    finish_grace_period();
    finish_recovery();
    if (config.controller == Controller::kGloo) {
      options_.notes.emplace_back("controller: gloo has no effect: Roundel never uses Gloo");
    }
    if (wants_mpirun_ || config.controller == Controller::kMpi) {
      options_.launcher_choice = Options::LauncherChoice::kMpirun;
    }
    if (wants_jsrun_) options_.launcher_choice = Options::LauncherChoice::kJsrun;
    if (wants_no_mpi_) options_.launcher_choice = Options::LauncherChoice::kNoMpi;
    if (options_.tcp) options_.variables["NCCL_IB_DISABLE"] = "1";
    if (options_.interfaces.empty()) return;
    for (const char* name : {"NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME"}) {
      options_.variables[name] = fmt::format("{}", fmt::join(options_.interfaces, ","));
    }
  }

  void finish_torchrun() {
    options_.variables.merge(master_);
    if (is_standalone_ && options_.host_count > 1)
      throw BadInput("--standalone is for one host, but --nnodes asks for more");
    if (is_standalone_) options_.host_count = 1;
    if (!ranks_per_host_) return;
    options_.slots_per_host = ranks_per_host_;
    for (Host& host : options_.hosts) {
      if (host.slots && host.slots < ranks_per_host_) {
        throw BadInput(fmt::format("--nproc-per-node is {}, but {} has {}", *ranks_per_host_,
                                   host.name, counted(*host.slots, "slot")));
      }
      host.slots.reset();
    }
  }

  void finish_grace_period() {
    constexpr const char* kVariable = "ROUNDEL_GRACE_SECONDS";
    if (grace_seconds_) options_.variables[kVariable] = std::to_string(*grace_seconds_);
    Environment environment = options_.variables;
    environment.merge(current_environment());
    std::erase_if(environment,
                  [](const auto& one) { return !one.first.ends_with("_GRACE_SECONDS"); });
    const Settings settings = Settings::read(environment);
    if (!settings.errors.empty()) throw BadInput("bad setting: " + settings.errors.front());
    options_.grace_seconds = static_cast<int>(settings.grace_seconds);
  }

  void finish_recovery() {
    Recovery& recovery = options_.recovery;
    const auto require_order = [](const char* lower_name, std::optional<int> lower,
                                  const char* upper_name, std::optional<int> upper) {
      if (!lower || !upper || *lower <= *upper) return;
      throw BadInput(fmt::format("{} is {}, which is more than {}, {}", lower_name, *lower,
                                 upper_name, *upper));
    };
    require_order("--min-np", recovery.min_ranks, "--max-np", recovery.max_ranks);
    require_order("--min-np", recovery.min_ranks, "-np", options_.ranks);
    require_order("-np", options_.ranks, "--max-np", recovery.max_ranks);
    if (!cooldown_.empty()) {
      require_order("the least cooldown", cooldown_[0], "the most", cooldown_[1]);
      recovery.cooldown = {cooldown_[0], cooldown_[1]};
    }
    if (options_.is_elastic()) return;
    if (recovery.cooldown || recovery.timeout_seconds ||
        (recovery.reset_limit && !recovery.max_restarts)) {
      options_.notes.emplace_back(
          "the elastic flags have no effect without --min-np or --host-discovery-script");
    }
  }

  /// A flag of tuning_table() that was on the command line.
  struct Given {
    const Tuning* tuning;
    std::string value;
    std::string name;
  };

  CLI::App app_;
  std::string group_;
  Options options_;
  std::optional<std::string> host_list_;
  std::optional<std::string> host_file_;
  std::optional<std::string> config_file_;
  std::optional<int> grace_seconds_;
  std::vector<int> cooldown_;
  bool wants_mpirun_ = false;
  bool wants_jsrun_ = false;
  bool wants_no_mpi_ = false;
  bool is_standalone_ = false;
  std::optional<int> ranks_per_host_;
  Environment master_;
  std::vector<Given> given_;  // applied after the config file, since flags win over it
};

}  // namespace

Options parse_options(std::string_view name, const Words& arguments) {
  return FlagParser(name).parse(arguments);
}

}  // namespace roundel::launcher
