#include "launcher/job/descriptor_budget.hpp"

#include <fmt/format.h>
#include <sys/resource.h>

#include <algorithm>

#include "common/text.hpp"
#include "launcher/errors.hpp"
#include "launcher/job/listener.hpp"

namespace roundel::launcher {
namespace {

/// For the listening socket, the signals, the pipes of the MPI launcher and of a discovery script,
/// and files that are open for a moment.
constexpr std::size_t kSpareDescriptors = 16;

}  // namespace

std::optional<DescriptorBudget> DescriptorBudget::divide(std::size_t available, std::size_t ranks) {
  const std::size_t connections = std::min({ranks, available / 2, kMostConnections});
  if (connections == 0) return {};
  const std::size_t relays = ranks == connections ? 0 : (ranks + connections - 1) / connections;
  if (relays > available / 4) return {};
  const std::size_t left = available - connections - relays;
  const std::size_t clients = std::min(left, Listener::room_for(connections));
  return DescriptorBudget{connections, clients, left - clients};
}

DescriptorBudget DescriptorBudget::claim(std::size_t ranks, bool has_output_files,
                                         std::size_t reserved) {
  const std::size_t taken = numbers_in("/proc/self/fd").size() + kSpareDescriptors + reserved;
  // The MPI launcher inherits the limit, and its own needs grow with the job too.
  const rlim_t wanted = taken + Listener::room_for(ranks) + ranks * (has_output_files ? 3 : 1);
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  limit.rlim_cur = std::clamp(wanted, limit.rlim_cur, limit.rlim_max);
  setrlimit(RLIMIT_NOFILE, &limit);
  const std::size_t available = limit.rlim_cur - std::min<rlim_t>(taken, limit.rlim_cur);
  if (const std::optional<DescriptorBudget> budget = divide(available, ranks)) return *budget;
  throw LaunchError(
      fmt::format("`ulimit -Hn` is {}, which is too few open files for {}. Raise that limit, or "
                  "start fewer ranks",
                  limit.rlim_max, counted(ranks, "rank")));
}

}  // namespace roundel::launcher
