#include "launcher/plan/layout.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cstdint>
#include <numeric>
#include <unordered_map>

#include "common/text.hpp"
#include "launcher/errors.hpp"

namespace roundel::launcher {
namespace {

/// A host that may get ranks.
struct Candidate {
  HostShare share;
  std::optional<int> slots;  // that the user gave
  std::optional<int> gpus;   // that the scheduler gave
  int weight = 1;
};

using Candidates = std::vector<Candidate>;

/// A job step of srun's stays within one component, so the other components would be left idle.
void refuse_heterogeneous_job(const Options& options, const Allocation& allocation) {
  if (allocation.components < 2 || (!options.hosts.empty() && allocation.holds(options.hosts)))
    return;
  throw BadInput(fmt::format(
      "this is a heterogeneous Slurm job of {0} components, and Roundel can start ranks only in "
      "the first. Ask for the nodes as one job, or start the ranks yourself with `srun "
      "--het-group=0-{1} --mpi=pmix`. To use the first component alone, add "
      "-H \"$SLURM_JOB_NODELIST_HET_GROUP_0\"",
      allocation.components, allocation.components - 1));
}

Candidates candidates_of(const Options& options, const Allocation& allocation) {
  const auto from_node = [&](const Node& node) {
    const int cpus = allocation.scheduler == Scheduler::kPbs ? 0 : node.slots;
    return Candidate{{node.name, 0, cpus}, options.slots_per_host, node.gpus, node.slots};
  };
  Candidates candidates;
  if (options.hosts.empty()) {
    for (const Node& node : allocation.nodes) candidates.push_back(from_node(node));
    if (candidates.empty()) candidates.push_back({{"localhost"}, options.slots_per_host, {}});
    return candidates;
  }
  std::unordered_map<std::string_view, const Node*> allocated;
  for (const Node& node : allocation.nodes) allocated.emplace(node.name, &node);
  for (const Host& host : options.hosts) {
    const auto node = allocated.find(host.name);
    candidates.push_back(node == allocated.end()
                             ? Candidate{{host.name}, options.slots_per_host, {}}
                             : from_node(*node->second));
    if (host.slots) candidates.back().slots = host.slots;
  }
  return candidates;
}

/// Divides `ranks` among the hosts in proportion to their weights. What is left over goes to the
/// largest remainders, first host first.
void spread(std::int64_t ranks, std::vector<Candidate*> open) {
  std::int64_t total = 0;
  for (const Candidate* one : open) total += one->weight;
  std::int64_t left = ranks;
  for (Candidate* one : open) {
    one->share.ranks = static_cast<int>(ranks * one->weight / total);
    left -= one->share.ranks;
  }
  std::stable_sort(open.begin(), open.end(), [&](const Candidate* one, const Candidate* other) {
    return ranks * one->weight % total > ranks * other->weight % total;
  });
  for (std::size_t index = 0; left > 0; --left) ++open[index++]->share.ranks;
}

void place_given_count(int ranks, Candidates& candidates) {
  int left = ranks;
  std::vector<Candidate*> open;
  for (Candidate& one : candidates) {
    if (!one.slots) open.push_back(&one);
    one.share.ranks = std::min(left, one.slots.value_or(0));
    left -= one.share.ranks;
  }
  if (left == 0) return;
  if (open.empty()) {
    throw BadInput(
        fmt::format("-np is {}, but the hosts have {} in all. Lower -np, or give more hosts or "
                    "slots, as in -H a:4,b:4",
                    ranks, counted(ranks - left, "slot")));
  }
  const auto has_gpus = [](const Candidate* one) { return one->gpus.value_or(0) > 0; };
  if (std::any_of(open.begin(), open.end(), has_gpus)) {
    for (Candidate* one : open) one->weight = one->gpus.value_or(0);
  }
  spread(left, std::move(open));
}

/// Gives each host its slots, or else a rank for each GPU or NUMA node. Returns the rule that it
/// chose, in words, if any host had no slots.
std::string place_by_hardware(const Options& options, Candidates& candidates,
                              const Survey& survey) {
  std::vector<std::pair<Candidate*, Hardware>> open;
  HostShares unknown;
  for (Candidate& one : candidates) {
    if (!options.gpus.empty()) one.gpus = static_cast<int>(options.gpus.size());
    one.share.ranks = one.slots.value_or(0);
    if (one.slots) continue;
    open.emplace_back(&one, Hardware{one.gpus.value_or(0)});
    if (!one.gpus) unknown.push_back({one.share.host, 1, one.share.allotted_cpus});
  }
  if (open.empty()) return {};
  const std::vector<Hardware> found = unknown.empty() ? std::vector<Hardware>() : survey(unknown);
  auto next = found.begin();
  std::size_t with_gpus = 0;
  for (auto& [one, hardware] : open) {
    if (!one->gpus) hardware = *next++;
    with_gpus += hardware.gpus > 0 ? 1 : 0;
  }
  for (auto& [one, hardware] : open)
    one->share.ranks = with_gpus > 0 ? hardware.gpus : hardware.numa_nodes;
  const std::string scope = open.size() < candidates.size() ? "where no count is given, " : "";
  if (with_gpus == 0) {
    return scope + "one for each NUMA node, since no GPU is visible; use -np to choose the number";
  }
  return scope + "one for each GPU" +
         (with_gpus < open.size() ? ", and none on hosts with no GPU" : "");
}

}  // namespace

int count_ranks(const HostShares& shares) {
  return std::accumulate(shares.begin(), shares.end(), 0,
                         [](int sum, const HostShare& share) { return sum + share.ranks; });
}

bool is_even(const HostShares& shares) {
  return std::all_of(shares.begin(), shares.end(),
                     [&](const HostShare& share) { return share.ranks == shares.front().ranks; });
}

Options with_hosts(Options options, const HostShares& shares) {
  options.hosts.clear();
  options.host_count.reset();
  for (const HostShare& share : shares) options.hosts.push_back({share.host, share.ranks});
  options.ranks = count_ranks(shares);
  return options;
}

bool needs_gpus_counted(const Options& options, const Allocation& allocation) {
  const std::vector<Node>& nodes = allocation.nodes;
  if (allocation.scheduler != Scheduler::kSlurm || nodes.size() == 1 || nodes[0].gpus) return false;
  const bool has_uneven_cpus = std::any_of(
      nodes.begin(), nodes.end(), [&](const Node& node) { return node.slots != nodes[0].slots; });
  return allocation.has_gpu_total || (options.ranks && options.hosts.empty() && has_uneven_cpus);
}

Layout lay_out(const Options& options, const Allocation& allocation, const Survey& survey) {
  refuse_heterogeneous_job(options, allocation);
  Candidates candidates = candidates_of(options, allocation);
  std::string basis;
  if (options.ranks) {
    place_given_count(*options.ranks, candidates);
  } else {
    basis = place_by_hardware(options, candidates, survey);
  }
  Layout layout;
  int ranks = 0;
  for (Candidate& one : candidates) {
    if (one.share.ranks > kMostRanksOnHost) {
      throw BadInput(fmt::format(
          "{} would have {} ranks, and the limit is {} on one host; lower -np, or add hosts",
          one.share.host, one.share.ranks, kMostRanksOnHost));
    }
    ranks += one.share.ranks;
    if (ranks > kMostRanks)
      throw BadInput(fmt::format("the job is too large: the limit is {} ranks", kMostRanks));
    if (one.share.ranks > 0) layout.shares.push_back(std::move(one.share));
  }
  if (!basis.empty()) {
    const std::size_t hosts = layout.shares.size();
    layout.note = fmt::format("{}{}: {}", counted(ranks, "rank"),
                              hosts > 1 ? " on " + counted(hosts, "host") : "", basis);
  }
  return layout;
}

}  // namespace roundel::launcher
