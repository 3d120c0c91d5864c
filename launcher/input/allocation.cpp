#include "launcher/input/allocation.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <unordered_map>
#include <unordered_set>

#include "common/launch_info.hpp"
#include "common/text.hpp"
#include "launcher/errors.hpp"
#include "launcher/input/text_file.hpp"

namespace roundel::launcher {
namespace {

using Nodes = std::vector<Node>;

/// Calls `parse` on the variable's value, if it has one.
template <typename Parse>
auto parse_variable(const Environment& environment, std::string_view name, Parse parse) {
  const std::string_view value = trimmed(value_of(environment, name));
  try {
    return value.empty() ? decltype(parse(value))() : parse(value);
  } catch (const BadInput& error) {
    throw BadInput(fmt::format("the scheduler's {}: {}", name, error.what()));
  }
}

Nodes parse_slurm_nodes(std::string_view list) {
  Nodes nodes;
  for (const std::string_view pattern : split_host_list(list)) {
    for (std::string& name : expand_host_range(pattern, kMostHosts - nodes.size())) {
      nodes.push_back({std::move(name), 1, {}});
    }
  }
  return nodes;
}

/// Adds up the GPUs in "4", "a100:4" or "a100:2,v100:2".
int parse_gpu_count(std::string_view text) {
  int total = 0;
  for (const std::string_view kind : split(text, ',')) {
    const std::optional<int> count = whole_number(kind.substr(kind.find_last_of(":=") + 1));
    if (!count || *count > kMostRanksOnHost)
      throw BadInput(cited(text) + " is not a count of GPUs");
    total += *count;
  }
  return total;
}

/// The GPUs in a list of trackable resources, such as "cpu=8,gres/gpu=1" or "gres/gpu:a100:2".
int parse_tres_gpus(std::string_view text) {
  int total = 0;
  for (const std::string_view resource : split(text, ',')) {
    const bool is_gpu = resource.starts_with("gres/gpu:") || resource.starts_with("gres/gpu=");
    if (is_gpu) total += parse_gpu_count(resource);
  }
  return total;
}

/// Gives the variables of a heterogeneous job's first component their usual names. salloc sets them
/// only with a suffix.
Environment with_first_component(Environment environment) {
  constexpr std::string_view kSuffix = "_HET_GROUP_0";
  Environment first;
  for (const auto& [name, value] : environment) {
    if (name.ends_with(kSuffix)) first[name.substr(0, name.size() - kSuffix.size())] = value;
  }
  environment.merge(first);
  return environment;
}

Nodes read_slurm(const Environment& environment) {
  Nodes nodes = parse_variable(environment, "SLURM_JOB_NODELIST", parse_slurm_nodes);
  if (nodes.empty()) nodes = parse_variable(environment, "SLURM_NODELIST", parse_slurm_nodes);
  const auto parse_counts = [&nodes](std::string_view text) {
    const auto counts = parse_slurm_counts(text, kMostHosts);
    if (!counts) throw BadInput(cited(text) + " is not a list of counts, such as 4(x2),1");
    // Inside a job step, some of these lists describe the job step and not the whole job.
    return counts->size() == nodes.size() ? *counts : std::vector<int>();
  };
  const auto cpus = parse_variable(environment, "SLURM_JOB_CPUS_PER_NODE", parse_counts);
  const auto tasks = parse_variable(environment, "SLURM_TASKS_PER_NODE", parse_counts);
  const int on_node = parse_variable(environment, "SLURM_GPUS_PER_NODE", parse_gpu_count);
  // Slurm 22.05 sets the first for --gpus-per-task, and 24.11 only the second.
  const int on_task = std::max(parse_variable(environment, "SLURM_GPUS_PER_TASK", parse_gpu_count),
                               parse_variable(environment, "SLURM_TRES_PER_TASK", parse_tres_gpus));
  for (std::size_t index = 0; index < nodes.size(); ++index) {
    if (!cpus.empty()) nodes[index].slots = std::max(cpus[index], 1);
    if (on_node > 0) {
      nodes[index].gpus = on_node;
    } else if (on_task > 0 && !tasks.empty()) {
      nodes[index].gpus = on_task * std::min(tasks[index], kMostRanksOnHost);
    }
  }
  return nodes;
}

Nodes nodes_from(const Hosts& hosts) {
  Nodes nodes;
  nodes.reserve(hosts.size());
  for (const Host& host : hosts) nodes.push_back({host.name, host.slots.value_or(1), {}});
  return nodes;
}

/// Reads a file that repeats each host's name once for each of its slots.
Nodes read_node_file(std::string_view path) {
  return nodes_from(parse_host_file(read_text_file(std::string(path), "node file"), path));
}

/// Parses a list of host names, each followed by its slots if `has_counts`.
Nodes parse_lsf_words(std::string_view text, bool has_counts) {
  const std::vector<std::string_view> words = words_of(text);
  const std::size_t stride = has_counts ? 2 : 1;
  Nodes nodes;
  std::unordered_map<std::string_view, std::size_t> positions;
  for (std::size_t at = 0; at < words.size(); at += stride) {
    check_host_name(words[at]);
    const std::optional<int> slots =
        has_counts ? whole_number(at + 1 < words.size() ? words[at + 1] : "") : 1;
    if (!slots || *slots < 1 || *slots > kMostRanksOnHost) {
      throw BadInput(fmt::format("{} is not followed by its count of slots", cited(words[at])));
    }
    const auto [position, is_new] = positions.try_emplace(words[at], nodes.size());
    if (is_new) nodes.push_back({std::string(words[at]), 0, {}});
    nodes[position->second].slots += *slots;
  }
  return nodes;
}

Nodes read_lsf(const Environment& environment, bool has_jsrun) {
  Nodes nodes = parse_variable(environment, "LSB_MCPU_HOSTS",
                               [](std::string_view text) { return parse_lsf_words(text, true); });
  for (const char* file : {"LSB_DJOB_HOSTFILE", "LSB_DJOB_RANKFILE"}) {
    if (nodes.empty()) nodes = parse_variable(environment, file, read_node_file);
  }
  if (nodes.empty()) {
    nodes = parse_variable(environment, "LSB_HOSTS",
                           [](std::string_view text) { return parse_lsf_words(text, false); });
  }
  if (has_jsrun && nodes.size() > 1 && nodes.front().slots == 1) nodes.erase(nodes.begin());
  return nodes;
}

}  // namespace

bool Allocation::holds(const Hosts& hosts) const {
  std::unordered_set<std::string_view> names;
  for (const Node& node : nodes) names.insert(node.name);
  return std::ranges::all_of(hosts, [&](const Host& host) { return names.contains(host.name); });
}

Allocation Allocation::read(const Environment& environment, bool has_jsrun) {
  const Environment slurm = with_first_component(environment);
  if (Nodes nodes = read_slurm(slurm); !nodes.empty()) {
    return {Scheduler::kSlurm, std::move(nodes), slurm.contains("SLURM_GPUS"),
            number_in(slurm, "SLURM_HET_SIZE").value_or(1)};
  }
  if (Nodes nodes = read_lsf(environment, has_jsrun); !nodes.empty()) {
    return {Scheduler::kLsf, std::move(nodes)};
  }
  if (Nodes nodes = parse_variable(environment, "PBS_NODEFILE", read_node_file); !nodes.empty()) {
    return {Scheduler::kPbs, std::move(nodes)};
  }
  return {};
}

}  // namespace roundel::launcher
