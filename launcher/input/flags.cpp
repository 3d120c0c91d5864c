#include "launcher/input/flags.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <CLI/CLI.hpp>
#include <algorithm>
#include <array>
#include <climits>

#include "common/cpus.hpp"
#include "common/text.hpp"
#include "launcher/errors.hpp"
#include "launcher/input/help.hpp"
#include "launcher/input/spelling.hpp"

namespace roundel::launcher {
namespace {

// The sections of --help that several functions below add to.
constexpr const char* kCommonSection = "Common flags";
constexpr const char* kTorchrunSection = "Flags from torchrun";
constexpr const char* kOtherSection = "Other flags";
constexpr const char* kHiddenSection = "";

/// torchrun's flags that are accepted and have no effect.
constexpr std::array kIgnoredTorchrunFlags{
    "--rdzv-backend", "--rdzv-endpoint",     "--rdzv-id",      "--rdzv-conf", "--local-addr",
    "--role",         "--monitor-interval",  "--start-method", "--log-dir",   "--redirects",
    "--tee",          "--local-ranks-filter"};

int parse_count(std::string_view text, int least, int most) {
  const std::optional<int> count = whole_number(trimmed(text));
  if (!count || *count < least || *count > most) {
    throw BadInput(fmt::format("{} is not a whole number from {} to {}", cited(text), least, most));
  }
  return *count;
}

/// Returns nothing for a rank on each GPU, which is the default.
std::optional<int> parse_ranks_per_host(std::string_view text) {
  if (text == "gpu" || text == "auto") return std::nullopt;
  return text == "cpu" ? static_cast<int>(own_cpus().size())
                       : parse_count(text, 1, kMostRanksOnHost);
}

int parse_host_count(std::string_view text) {
  const std::vector<std::string_view> limits = split(text, ':');
  if (limits.size() > 2 || limits.front() != limits.back())
    throw BadInput(
        "a range of hosts is not supported; for elastic training, use --min-np and --max-np");
  return parse_count(limits.front(), 1, kMostRanks);
}

double parse_seconds(const std::string& text) {
  double seconds = 0;
  if (CLI::detail::lexical_cast(text, seconds) && seconds >= 0 && seconds <= 86400) return seconds;
  throw BadInput(cited(text) + " is not a number of seconds from 0 to 86400");
}

std::string not_empty(std::string text) {
  if (text.empty()) throw BadInput("the value is empty");
  return text;
}

std::vector<int> parse_gpus(std::string_view text) {
  const std::optional<std::vector<int>> gpus = parse_ranges(text, 255);
  if (!gpus) throw BadInput(cited(text) + " is not a list of GPUs, such as 0,2 or 0-3");
  if (std::set(gpus->begin(), gpus->end()).size() < gpus->size()) {
    throw BadInput(cited(text) +
                   " repeats a GPU; list each once. To put several ranks on one GPU, raise -np");
  }
  return *gpus;
}

/// Refuses text that would need quoting: MPI launchers pass it on to ssh and to their daemons as
/// shell text.
std::string plain_word(std::string_view text) {
  const std::string path(text.substr(text.starts_with("~/") ? 1 : 0));
  if (join_shell_words({&path, 1}) != path || text.starts_with('-')) {
    throw BadInput(
        cited(text) +
        " has a character that mpirun cannot pass on; use only letters, digits and _-+=.,:/@%");
  }
  return std::string(text);
}

/// Every name of a flag, with its dashes. One such as -np comes first.
Words names_of_flag(const CLI::Option& option) {
  Words names;
  for (const auto& [alias, full_name] : kSingleDashAliases) {
    if (full_name == "--" + option.get_single_name()) names.emplace_back(alias);
  }
  for (const std::string& name : option.get_snames()) names.push_back("-" + name);
  for (const std::string& name : option.get_lnames()) names.push_back("--" + name);
  return names;
}

/// Declares one subcommand's flags to CLI11, and fills in GivenFlags as CLI11 finds them. The help
/// lists the flags in the order of their declaration.
class FlagParser {
 public:
  explicit FlagParser(std::string_view subcommand) : subcommand_(subcommand) {
    if (subcommand == "scale") declare_scale();
    if (subcommand == "sweep") declare_sweep();
    if (is_one_job()) declare_rank_count();
    declare_common();
    declare_hosts();
    declare_mpi();
    declare_failures();
    if (is_one_job()) {
      declare_elastic();
      declare_torchrun();
      for (const Tuning& tuning : tuning_table()) declare_tuning(tuning);
    }
    if (subcommand != "doctor") declare_script();
    declare_others();
  }

  GivenFlags parse(const Words& arguments) && {
    CommandLine line = respell(arguments, spellings());
    options_.command = std::move(line.command);
    std::reverse(line.flags.begin(), line.flags.end());  // CLI11 takes them from the back
    try {
      app_.parse(line.flags);
    } catch (const CLI::CallForHelp&) {
      options_.reply = help_text();
    } catch (const CLI::CallForVersion&) {
      options_.reply = ROUNDEL_VERSION "\n";
    } catch (const CLI::Error& error) {
      refuse_conflicts();
      throw BadInput(error.what());
    }
    return std::move(given_);
  }

 private:
  /// `scale` and `sweep` start many jobs, and so lack the flags that describe a single one.
  [[nodiscard]] bool is_one_job() const { return subcommand_ == "run" || subcommand_ == "doctor"; }

  /// Declares a flag that takes a value. If it is repeated the last wins, as in horovodrun, unless
  /// the caller changes the option that this returns.
  CLI::Option* value(const std::string& names, const std::string& type, const std::string& help,
                     std::function<void(const std::string&)> take) {
    const std::string shown(names == "-n,--num-proc" ? "-np" : split(names, ',').back());
    const auto take_all = [take = std::move(take), shown](const CLI::results_t& texts) {
      try {
        for (const std::string& text : texts) take(text);
      } catch (const BadInput& error) {
        throw BadInput(fmt::format("{}: {}", shown, error.what()));
      }
      return true;
    };
    return app_.add_option(names, take_all, help)->type_name(type)->group(section_)->take_last();
  }

  /// Declares a flag that takes no value.
  CLI::Option* flag(const std::string& names, const std::string& help, bool& target) {
    return app_.add_flag(names, target, help)->group(section_);
  }

  /// Declares a flag that takes a whole number.
  void count(const char* names, const char* type, const char* help, int least, int most,
             auto& target) {
    value(names, type, help, [=, &target](auto& text) { target = parse_count(text, least, most); });
  }

  /// Declares a flag that takes the path of a file or a folder.
  void path(const char* names, const char* type, const char* help, auto& target) {
    value(names, type, help, [&target](auto& text) { target = not_empty(text); });
  }

  void declare_rank_count() {
    count("-n,--num-proc", "N",
          "Number of ranks (processes) to start, on all hosts together. Default: one for each GPU "
          "or, with no GPU, for each NUMA node",
          1, kMostRanks, options_.ranks);
  }

  void declare_grid() {
    value("--vary", "NAME=A,B",
          "Try each value, by adding `--NAME value` to the command, or by replacing {NAME} in it. "
          "Repeat the flag to try every combination",
          [this](auto& text) { add_variation(options_.experiments.grid, text); })
        ->take_all();
  }

  void declare_scale() {
    Experiments& scale = options_.experiments;
    value("-n,--num-proc", "LIST",
          "Numbers of ranks to try, such as 1,4,8. Default: 1, 2, 4 and so on, up to the number of "
          "GPUs",
          [&](auto& text) {
            std::set<int> counts;
            for (const auto piece : split(text, ','))
              counts.insert(parse_count(piece, 1, kMostRanks));
            scale.rank_counts.assign(counts.begin(), counts.end());
          });
    declare_grid();
    count("--steps", "N",
          "Time at least N steps of each combination, and at least one second. Default: 20", 1,
          1'000'000, scale.steps);
    count("--timeout", "SECONDS", "Give up on a combination after this long. Default: 600", 1,
          INT_MAX, scale.timeout_seconds);
    path("--report", "FILE.html", "Where to write the page with the plots. Default: scale.html",
         options_.report);
  }

  void declare_sweep() {
    Experiments& sweep = options_.experiments;
    count("-n,--num-proc", "N", "Number of ranks (processes) in each trial. Default: 1", 1,
          kMostRanksOnHost, sweep.ranks_per_trial);
    declare_grid();
    path("--file", "FILE",
         "Run a trial for each line of FILE, with that line's arguments added to the command",
         sweep.trial_file);
    value("--metric", "NAME",
          "Put in the table the last number that each trial prints after NAME. May be repeated. "
          "Default: every name=number on the last line that has any",
          [&](auto& text) { sweep.metrics.push_back(not_empty(text)); })
        ->take_all();
    count("--per-gpu", "N", "Number of trials that run at once on each GPU. Default: 1", 1, 64,
          sweep.trials_per_gpu);
    value("--stagger", "SECONDS", "Wait at least this long between the starts of two trials",
          [&](auto& text) { sweep.stagger_seconds = parse_seconds(text); });
    section_ = "Resuming a sweep";
    path("--dir", "DIR",
         "Folder for the logs, the results and the record of finished trials. Default: sweep-HASH, "
         "with a hash of the command",
         sweep.folder);
    flag("--retry-failed", "Run the trials that failed last time again", sweep.retries_failed);
    value("--if-changed", "keep|rerun",
          "If the script has changed since some trials ran, keep their results or run them again. "
          "Default: stop with an error",
          [&](auto& text) {
            using enum Experiments::IfChanged;
            if (text != "keep" && text != "rerun")
              throw BadInput(cited(text) + " is not keep or rerun");
            sweep.if_changed = text == "keep" ? kKeep : kRerun;
          });
  }

  void declare_common() {
    section_ = kCommonSection;
    auto* hosts =
        value("-H,--hosts", "LIST",
              subcommand_ == "sweep" ? "Hosts to use, such as a,b or node[01-08]. With a:4, host a "
                                       "runs up to 4 trials at once"
                                     : "Hosts to use, such as a,b or node[01-08]. With a:4, host a "
                                       "has 4 slots, so it gets up to 4 ranks",
              [this](auto& text) { given_.host_list = text; });
    value("--hostfile", "FILE",
          "Read the hosts from FILE, one on each line, written as `a`, `a:4` or `a slots=4`",
          [this](auto& text) { given_.host_file = text; })
        ->excludes(hosts);
    value("--gpus", "LIST", "Use only these of each host's visible GPUs, such as 0,2 or 0-3",
          [this](auto& text) { options_.gpus = parse_gpus(text); });
    flag("--dry-run", "Print what would be started, and start nothing", options_.dry_run);
    if (!is_one_job()) return;
    path("--report", "FILE.html",
         "Write a page that shows where the time of each training step goes", options_.report);
    value("--output-filename", "DIR",
          "Also save each rank's output, in DIR/rank.N/stdout and DIR/rank.N/stderr",
          [this](auto& text) { options_.output_folder = text; });
  }

  void declare_hosts() {
    section_ = "Hosts and network";
    count("--slots-per-host", "N",
          subcommand_ == "sweep"
              ? "Number of trials to run at once on each host that is listed without a count"
              : "Number of slots on each host that is listed without a count",
          1, kMostRanksOnHost, options_.slots_per_host);
    value("-p,--ssh-port", "N", "Port on which to reach other hosts with ssh", [this](auto& text) {
      options_.ssh_arguments.insert(options_.ssh_arguments.end(),
                                    {"-p", std::to_string(parse_count(text, 1, 65535))});
    });
    value("-i,--ssh-identity-file", "FILE", "Private key for logging in to other hosts with ssh",
          [this](auto& text) {
            options_.ssh_arguments.insert(options_.ssh_arguments.end(), {"-i", plain_word(text)});
          });
    value("--network-interface,--network-interfaces", "LIST",
          "Network interfaces to use between hosts, such as ib0,eth0",
          [this](auto& text) {
            for (const auto name : split(text, ',')) {
              options_.interfaces.push_back(plain_word(trimmed(name)));
            }
          })
        ->take_all();
    flag("--tcp", "Make NCCL and Spectrum MPI use TCP instead of InfiniBand", options_.tcp);
    count("--control-port", "N",
          "TCP port on which other hosts connect back to this command. Set it if a firewall is in "
          "the way. Default: any free port",
          1, 65535, options_.control_port);
  }

  void declare_mpi() {
    section_ = "MPI";
    auto* mpi = flag("--mpi",
                     "Start the ranks with mpirun, even on one host or under Slurm. Use it if the "
                     "program calls MPI itself",
                     given_.wants_mpirun);
    auto* jsrun =
        flag("--jsrun", "Start the ranks with jsrun, inside an LSF job", given_.wants_jsrun)
            ->excludes(mpi);
    auto* no_mpi = flag("--no-mpi", "Start the ranks without MPI. Only for a job on one host",
                        given_.wants_no_mpi)
                       ->excludes(mpi, jsrun);
    value("--mpi-args", "TEXT", "Extra arguments for mpirun, as one quoted string",
          [this](auto& text) { options_.mpi_arguments = split_shell_words(text); })
        ->excludes(no_mpi);
    value("--binding-args", "TEXT",
          "Arguments for mpirun or jsrun that bind ranks to cores. Roundel then does no binding of "
          "its own",
          [this](auto& text) { options_.binding_arguments = split_shell_words(text); })
        ->excludes(no_mpi);
  }

  void declare_failures() {
    section_ = "Failures";
    if (is_one_job()) {
      count("--max-restarts", "N", "Restart the job after a failure, up to N times", 0, INT_MAX,
            options_.recovery.max_restarts);
      path("--state-dir", "DIR",
           "Folder in which an elastic State's commit() saves, and from which the job resumes. "
           "Default: a temporary folder, if the job can restart",
           options_.recovery.state_folder);
    }
    count("--grace-period", "SECONDS",
          "Time that a rank gets to finish saving after a failure or a signal, before it is "
          "killed. Default: 10",
          0, 86400, given_.grace_seconds);
  }

  void declare_elastic() {
    section_ = "Elastic training (hosts may join and leave)";
    Recovery& recovery = options_.recovery;
    value(
        "--host-discovery-script", "COMMAND",
        "Shell command that prints the available hosts, as in a host file. It is run every second",
        [this](auto& text) { options_.discovery_script = text; })
        ->excludes("--hosts", "--hostfile");
    count("--min-num-proc,--min-np", "N",
          "When a host fails, restart without it, as long as at least N ranks remain", 1,
          kMostRanks, recovery.min_ranks);
    count("--max-num-proc,--max-np", "N", "When hosts are added, grow the job up to N ranks", 1,
          kMostRanks, recovery.max_ranks);
    count("--reset-limit", "N",
          "Give up after N restarts, counting both failures and changes of hosts", 0, INT_MAX,
          recovery.reset_limit);
    count("--elastic-timeout", "SECONDS",
          "Give up after waiting this long for enough hosts. Default: 600", 0, INT_MAX,
          recovery.timeout_seconds);
    value("--blacklist-cooldown-range", "MIN MAX",
          "Try a failed host again after a wait of MIN to MAX seconds, which doubles with each "
          "failure. Default: never use it again",
          [this](auto& text) { given_.cooldown.push_back(parse_count(text, 1, 3600)); })
        ->expected(2);
  }

  void declare_torchrun() {
    section_ = kTorchrunSection;
    value("--nproc-per-node", "N|gpu|cpu",
          "Number of ranks on each host, or one for each GPU, or one for each CPU",
          [this](auto& text) { given_.ranks_per_host = parse_ranks_per_host(text); })
        ->excludes("--num-proc", "--slots-per-host");
    value("--nnodes", "N", "Use only the first N hosts", [this](auto& text) {
      options_.host_count = parse_host_count(text);
    })->excludes("--host-discovery-script");
    flag("--standalone", "Use only one host", given_.is_standalone)
        ->excludes("--host-discovery-script");
    value("--master-addr", "HOST", "Set MASTER_ADDR. Default: an address of rank 0's host",
          [this](auto& text) { options_.variables["MASTER_ADDR"] = not_empty(text); });
    value("--master-port", "N", "Set MASTER_PORT. Default: a free port", [this](auto& text) {
      if (text != "0")
        options_.variables["MASTER_PORT"] = std::to_string(parse_count(text, 1, 65535));
    });
    section_ = kHiddenSection;
    value("--node-rank", "0", "", [](auto& text) {
      if (text == "0") return;
      throw BadInput(
          "`roundel run` is started once, and starts the ranks on every host. Run it on one host "
          "only, and list the hosts with -H");
    });
    for (const std::string name : kIgnoredTorchrunFlags) {
      value(name, "TEXT", "", [this, name](auto& /*text*/) {
        options_.notes.push_back(name + " is a flag of torchrun, and has no effect here");
      });
    }
  }

  void declare_script() {
    section_ = kTorchrunSection;
    auto* is_module =
        flag("-m,--module", "Run COMMAND as a Python module, like `python -m`", options_.is_module);
    flag("--no-python", "Run a .py file directly, without putting Python before it",
         options_.has_no_python)
        ->excludes(is_module);
  }

  void declare_tuning(const Tuning& tuning) {
    const char* section = tuning.why_ignored.empty() ? "Runtime settings" : kHiddenSection;
    const auto add = [&](std::string_view names, std::string_view state, const std::string& help) {
      const auto take = [=, this, &tuning](const CLI::results_t& texts) {
        given_.tunings.push_back({&tuning, tuning.is_switch() ? std::string(state) : texts.back(),
                                  std::string(split(names, ',').front())});
        return true;
      };
      return app_.add_option(std::string(names), take, help)
          ->expected(tuning.is_switch() ? 0 : 1)
          ->type_name(placeholder_for(tuning.type))
          ->group(section)
          ->take_last();
    };
    CLI::Option* on = add(tuning.flags, "true", std::string(tuning.help));
    if (tuning.off_flags.empty()) return;
    add(tuning.off_flags, "false", "The opposite of --" + on->get_single_name())->excludes(on);
  }

  static const char* placeholder_for(Tuning::Type type) {
    if (type == Tuning::Type::kChoice) return "NAME";
    return type == Tuning::Type::kText ? "FILE" : "N";
  }

  void declare_others() {
    section_ = kOtherSection;
    if (is_one_job()) {
      value("--config-file", "FILE",
            "Read settings from a YAML file in horovodrun's format. Flags override the file",
            [this](auto& text) { given_.config_file = text; });
      flag("--prefix-output-with-timestamp", "Put the time before each line of output",
           options_.timestamps);
      auto* check = flag("--check-build", "List the frameworks and libraries that are available",
                         options_.check_build);
      flag("--json", "With --check-build, print the list as JSON", options_.json)->needs(check);
    }
    flag("--verbose",
         "Print the placement of the ranks, the launch command, and all the output of mpirun or "
         "srun",
         options_.verbose);
    app_.set_version_flag("-v,--version", ROUNDEL_VERSION, "Print Roundel's version")
        ->group(section_);
    app_.set_help_flag("-h,--help", "Print this help")->group(section_);
  }

  /// Throws if two flags that exclude each other were given. CLI11's own message leaves out the
  /// names of hidden flags.
  void refuse_conflicts() const {
    for (const CLI::Option* one : app_.get_options()) {
      for (const CLI::Option* other : one->get_excludes()) {
        if (one->empty() || other->empty()) continue;
        throw BadInput(fmt::format("--{} cannot be used with --{}; remove one of the two",
                                   one->get_single_name(), other->get_single_name()));
      }
    }
  }

  [[nodiscard]] std::vector<FlagSpelling> spellings() const {
    std::vector<FlagSpelling> flags;
    for (const CLI::Option* option : app_.get_options()) {
      FlagSpelling& flag = flags.emplace_back(FlagSpelling{{}, option->get_items_expected_min()});
      // torchrun's flags cannot be abbreviated, or some abbreviations that horovodrun accepts would
      // become ambiguous.
      const std::string long_name = "--" + option->get_single_name();
      flag.has_abbreviations = option->get_group() != kTorchrunSection &&
                               long_name != "--node-rank" &&
                               std::ranges::count(kIgnoredTorchrunFlags, long_name) == 0;
      for (const std::string& name : option->get_snames()) flag.names.push_back("-" + name);
      for (const std::string& name : option->get_lnames()) flag.names.push_back("--" + name);
    }
    return flags;
  }

  [[nodiscard]] std::string help_text() const {
    std::vector<FlagHelp> flags;
    for (const CLI::Option* option : app_.get_options()) {
      if (option->get_group().empty()) continue;
      std::string synopsis = fmt::format("{}", fmt::join(names_of_flag(*option), ", "));
      if (option->get_items_expected_min() > 0) synopsis += " " + option->get_type_name();
      flags.push_back({option->get_group(), std::move(synopsis), option->get_description()});
    }
    return subcommand_help(subcommand_, flags);
  }

  std::string_view subcommand_;
  CLI::App app_;
  std::string section_ = kCommonSection;  // of the flags that are declared next
  GivenFlags given_;
  Options& options_ = given_.options;
};

}  // namespace

GivenFlags parse_flags(std::string_view subcommand, const Words& arguments) {
  return FlagParser(subcommand).parse(arguments);
}

}  // namespace roundel::launcher
