#include "launcher/plan/command.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "launcher/local.hpp"

namespace roundel::launcher {
namespace {

using Kind = MpiLauncher::Kind;

// Linux limits one argument to 128 KiB.
constexpr std::size_t kMostHostsInArgument = 400;

void append(Words& words, const Words& more) {
  words.insert(words.end(), more.begin(), more.end());
}

std::string comma_list(const Words& words) { return fmt::format("{}", fmt::join(words, ",")); }

/// Formats each host by `pattern`, which has the host's name as {0} and its ranks as {1}.
std::string list_hosts(const HostShares& shares, std::string_view pattern,
                       std::string_view separator) {
  Words entries;
  for (const HostShare& share : shares) {
    entries.push_back(fmt::format(fmt::runtime(pattern), share.host, share.ranks));
  }
  return fmt::format("{}", fmt::join(entries, separator));
}

std::string line_for_each_rank(const HostShares& shares) {
  std::string text;
  for (const HostShare& share : shares) {
    for (int rank = 0; rank < share.ranks; ++rank) text += share.host + "\n";
  }
  return text;
}

bool is_whole_allocation(const Plan& plan) {
  return std::equal(plan.shares.begin(), plan.shares.end(), plan.allocation.nodes.begin(),
                    plan.allocation.nodes.end(), [](const HostShare& share, const Node& node) {
                      return share.host == node.name;
                    });
}

/// The names of the variables that mean the same on another host, and so are forwarded. Their
/// values never go on the command line.
Words portable_names(const Environment& environment, const Words& unset) {
  Words names;
  for (const auto& variable : environment) {
    const std::string& name = variable.first;
    if (std::ranges::count(unset, name) > 0) continue;
    const bool is_identifier =
        !name.empty() && std::all_of(name.begin(), name.end(), [](unsigned char character) {
          return std::isalnum(character) != 0 || character == '_';
        });
    if (is_identifier && !name.ends_with("CUDA_VISIBLE_DEVICES") && !name.starts_with("SSH_") &&
        !name.starts_with("BASH_FUNC_") && name != "HOSTNAME" && name != "OLDPWD" && name != "_") {
      names.push_back(name);
    }
  }
  return names;
}

void add_open_mpi_network(const Plan& plan, Words& line) {
  const bool is_5 = plan.mpi_launcher.kind == Kind::kOpenMpi5;
  const std::string daemons = is_5 ? "--prtemca" : "--mca";
  const std::string shell = is_5 ? "plm_ssh_" : "plm_rsh_";
  const auto set_unless_user_has = [&](const std::string& name, const std::string& value) {
    const Words& theirs = plan.options.mpi_arguments;
    if (!plan.environment.contains((is_5 ? "PRTE_MCA_" : "OMPI_MCA_") + name) &&
        std::find(theirs.begin(), theirs.end(), name) == theirs.end()) {
      append(line, {daemons, name, value});
    }
  };
  // Open MPI refuses to start without a remote shell, even if it has no use for one.
  if (!plan.has_ssh && plan.shares.size() == 1) set_unless_user_has(shell + "agent", "false");
  if (!plan.options.ssh_arguments.empty()) {
    append(line, {daemons, shell + "args",
                  fmt::format("{}", fmt::join(plan.options.ssh_arguments, " "))});
  }
  // Otherwise daemons start each other, which takes keys between all the hosts.
  if (plan.shares.size() >= 64) set_unless_user_has(shell + "no_tree_spawn", "1");
  const bool has_domains = std::any_of(plan.shares.begin(), plan.shares.end(), [](auto& share) {
    return share.host.find('.') != std::string::npos &&
           share.host.find_first_not_of("0123456789.") != std::string::npos;
  });
  if (has_domains && plan.allocation.scheduler == Scheduler::kNone) {
    set_unless_user_has(is_5 ? "prte_keep_fqdn_hostnames" : "orte_keep_fqdn_hostnames", "1");
  }
  if (!plan.options.interfaces.empty()) {
    const std::string names = comma_list(plan.options.interfaces);
    append(line, {"--mca", "btl_tcp_if_include", names});
    append(line, {daemons, is_5 ? "prte_if_include" : "oob_tcp_if_include", names});
  }
  if (plan.options.tcp && plan.mpi_launcher.kind == Kind::kSpectrum) line.emplace_back("-tcp");
}

/// Whether mpirun would number the hosts differently from the plan. Whatever the order of -H, Open
/// MPI 4 gives the first ranks to its own host, and 5 follows the order of a scheduler's
/// allocation.
bool would_reorder_hosts(const Plan& plan) {
  if (plan.mpi_launcher.kind != Kind::kOpenMpi5) {
    return !plan.own_host.empty() && plan.own_host != plan.shares[0].host;
  }
  return plan.allocation.scheduler != Scheduler::kNone && !is_whole_allocation(plan);
}

void plan_open_mpi(const Plan& plan, Command& command) {
  Words& line = command.arguments;
  append(line, {"--allow-run-as-root", "-np", std::to_string(count_ranks(plan.shares))});
  const bool needs_sequence = would_reorder_hosts(plan) && !plan.options.binding_arguments;
  if (needs_sequence) {
    append(line, {"--hostfile", plan.file_path});
    command.file = line_for_each_rank(plan.shares);
  } else if (plan.shares.size() <= kMostHostsInArgument) {
    append(line, {"-H", list_hosts(plan.shares, "{0}:{1}", ",")});
  } else {
    append(line, {"--hostfile", plan.file_path});
    command.file = list_hosts(plan.shares, "{0} slots={1}\n", "");
  }
  // -H gives the slots, unless a scheduler has given fewer.
  if (plan.allocation.scheduler != Scheduler::kNone) line.emplace_back("--oversubscribe");
  append(line, plan.options.binding_arguments.value_or(
                   Words{"--bind-to", "none", "--map-by", needs_sequence ? "seq" : "slot"}));
  add_open_mpi_network(plan, line);
  for (const std::string& name : portable_names(plan.environment, command.unset)) {
    append(line, {"-x", name});
  }
  append(line, plan.options.mpi_arguments);
  // mpirun would sleep twice for a second after a failure, when the ranks have already been ended.
  if (!plan.environment.contains("OMPI_MCA_odls_base_sigkill_timeout")) {
    command.set["OMPI_MCA_odls_base_sigkill_timeout"] = "0";
  }
}

void plan_hydra(const Plan& plan, Command& command) {
  const bool is_intel = plan.mpi_launcher.kind == Kind::kIntel;
  const Options& options = plan.options;
  Words& line = command.arguments;
  if (is_even(plan.shares) && plan.shares.size() <= kMostHostsInArgument) {
    append(line, {"-hosts", list_hosts(plan.shares, "{0}", ","), "-ppn",
                  std::to_string(plan.shares[0].ranks)});
  } else {
    append(line, {"-machinefile", plan.file_path});
    command.file = list_hosts(plan.shares, "{0}:{1}\n", "");
  }
  append(line, options.binding_arguments.value_or(is_intel ? Words{} : Words{"-bind-to", "none"}));
  if (is_intel) {
    if (!options.binding_arguments) command.set["I_MPI_PIN"] = "0";
    command.set["I_MPI_JOB_RESPECT_PROCESS_PLACEMENT"] = "0";
  } else if (plan.shares.size() > 1 || plan.own_host.empty()) {
    // MPICH's -genvlist never forwards the last variable of mpirun's environment. That environment
    // is sorted, so this dummy takes the last place.
    command.set["zzz_roundel"] = "1";
  }
  if (!options.ssh_arguments.empty()) {
    const std::string ssh = fmt::format("{}", fmt::join(options.ssh_arguments, " "));
    if (is_intel) {
      append(line, {"-bootstrap", "ssh", "-bootstrap-exec-args", ssh});
    } else {
      append(line, {"-launcher", "ssh"});
      command.set["HYDRA_LAUNCHER_EXTRA_ARGS"] = ssh;
    }
  }
  if (!options.interfaces.empty()) append(line, {"-iface", options.interfaces[0]});
  append(line, {"-genvlist", comma_list(portable_names(plan.environment, command.unset))});
  append(line, options.mpi_arguments);
  append(line, {"-np", std::to_string(count_ranks(plan.shares))});
}

void plan_srun(const Plan& plan, Command& command) {
  Words& line = command.arguments;
  if (!plan.mpi_launcher.plugin.empty()) line.push_back("--mpi=" + plan.mpi_launcher.plugin);
  line.push_back(fmt::format("--ntasks={}", count_ranks(plan.shares)));
  const bool overcommits =
      std::any_of(plan.shares.begin(), plan.shares.end(),
                  [](const HostShare& share) { return share.ranks > share.allotted_cpus; });
  // When srun overcommits, it goes by the nodes' CPUs and not by --ntasks-per-node.
  if (is_even(plan.shares) && is_whole_allocation(plan) &&
      (!overcommits || plan.shares.size() <= 1)) {
    append(line,
           {fmt::format("--nodes={}", plan.shares.size()),
            fmt::format("--ntasks-per-node={}", plan.shares[0].ranks), "--distribution=block"});
  } else {
    // srun counts the file's hosts itself, and from Slurm 23.11.4 refuses --nodes beside this.
    append(line, {"--distribution=arbitrary", "--nodelist=" + plan.file_path});
    command.file = line_for_each_rank(plan.shares);
  }
  if (overcommits) line.emplace_back("--overcommit");
  // These are spelt out because the site, or sbatch, may have changed their defaults.
  append(line,
         {"--cpu-bind=none", "--kill-on-bad-exit=1", "--wait=0", "--export=ALL", "--input=0"});
}

/// All the job's GPUs on the hosts where srun starts something, or 0 if that is not known.
int count_gpus_of_job_step(const Plan& plan) {
  // Open MPI's mpirun acts as the daemon of its own host, so srun starts nothing there.
  const std::string spared =
      plan.mpi_launcher.launcher_kind() == LauncherKind::kOpenMpi ? plan.own_host : "";
  std::map<std::string_view, int> gpus;
  for (const Node& node : plan.allocation.nodes) gpus[node.name] = node.gpus.value_or(0);
  int total = 0;
  for (const HostShare& share : plan.shares) total += share.host == spared ? 0 : gpus[share.host];
  return total;
}

/// Sets the variables that srun reads. An mpirun needs them too, since under Slurm it starts its
/// daemons with srun, and the ranks get what their daemon was given.
void prepare_job_step(const Plan& plan, Command& command) {
  // A job step that does not ask for GPUs inherits the job's request. A count for each task would
  // hide some of a node's GPUs, and the job's total is too many for a subset of its nodes.
  if (const int gpus = count_gpus_of_job_step(plan);
      gpus > 0 && !plan.environment.contains("SLURM_GPUS_PER_NODE")) {
    command.set["SLURM_GPUS"] = std::to_string(gpus);
  }
  // If we are inside a job step already, it would otherwise hold the resources that this one needs.
  if (plan.environment.contains("SLURM_STEP_ID")) command.set["SLURM_OVERLAP"] = "1";
  // Hide the batch job's per-task settings from srun. They describe other tasks than ours, and
  // would show each rank only its own GPU. The variables are unset because --gpu-bind=none makes
  // Slurm 22.05 leave CUDA_VISIBLE_DEVICES unset.
  for (const auto& variable : plan.environment) {
    for (const char* stem :
         {"SLURM_NTASKS_PER_", "SLURM_CPUS_PER_TASK", "SRUN_CPUS_PER_TASK", "SLURM_TRES_PER_TASK",
          "SLURM_GPUS_PER_TASK", "SLURM_GPU_BIND", "SLURM_TRES_BIND", "SLURM_CPU_BIND",
          "SLURM_HOSTFILE", "SLURM_EXACT"}) {
      if (variable.first.starts_with(stem)) command.unset.push_back(variable.first);
    }
  }
}

/// The text of jsrun's explicit resource file (ERF). It gives every rank the whole of its host,
/// which the supervisors then divide.
std::string explicit_resources(const HostShares& shares) {
  std::string text =
      "overlapping_rs: allow\ncpu_index_using: logical\n"
      "oversubscribe_cpu: allow\noversubscribe_gpu: allow\noversubscribe_mem: allow\n";
  int rank = 0;
  for (const HostShare& share : shares) {
    for (const int end = rank + share.ranks; rank < end; ++rank) {
      text +=
          fmt::format("rank: {}: {{ hostname: {}; cpu: * ; gpu: * ; mem: * }}\n", rank, share.host);
    }
  }
  return text;
}

void plan_jsrun(const Plan& plan, Command& command) {
  const Options& options = plan.options;
  Words& line = command.arguments;
  if (options.binding_arguments) {
    append(line, *options.binding_arguments);
  } else if (is_even(plan.shares) && (options.hosts.empty() || is_whole_allocation(plan))) {
    // One resource set for each whole host, so that every rank sees every GPU.
    append(line,
           {"-n", std::to_string(plan.shares.size()), "-r", "1", "-a",
            std::to_string(plan.shares[0].ranks), "-c", "ALL_CPUS", "-g", "ALL_GPUS", "-b", "rs"});
  } else {
    append(line, {"--erf_input", plan.file_path});
    command.file = explicit_resources(plan.shares);
  }
  Words spectrum = options.mpi_arguments;
  if (options.tcp) spectrum.insert(spectrum.begin(), "-tcp");
  if (!spectrum.empty()) line.push_back("--smpiargs=" + join_shell_words(spectrum));
}

}  // namespace

Command command_for(const Plan& plan) {
  Command command;
  command.arguments.push_back(plan.mpi_launcher.program);
  if (plan.allocation.scheduler == Scheduler::kSlurm && plan.mpi_launcher.kind != Kind::kLocal)
    prepare_job_step(plan, command);
  switch (plan.mpi_launcher.launcher_kind()) {
    case LauncherKind::kHydra: plan_hydra(plan, command); break;
    case LauncherKind::kSrun: plan_srun(plan, command); break;
    case LauncherKind::kJsrun: plan_jsrun(plan, command); break;
    case LauncherKind::kLocal:
      append(command.arguments, {kLocalCommand, std::to_string(count_ranks(plan.shares))});
      break;
    default: plan_open_mpi(plan, command);
  }
  append(command.arguments, plan.task);
  return command;
}

}  // namespace roundel::launcher
