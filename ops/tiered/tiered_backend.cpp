// A collective has up to three stages: one in the host, one along the rails, and one more in the
// host. The data is cut into windows, so that the network is busy with one while the host's ranks
// finish the one before and prepare the next:
//
//               turn 0    turn 1    turn 2    turn 3
//   window 0    before    across    after
//   window 1              before    across    after
#include "ops/tiered/tiered_backend.hpp"

namespace roundel::tiered {
namespace {

/// A rail that would carry less than this is not worth its messages.
constexpr std::size_t kLeastOnRail = std::size_t{16} << 10;

ByteList concatenate(std::span<const ByteList> lists) {
  ByteList result;
  for (const ByteList& list : lists) result.append(list);
  return result;
}

Task nothing() { co_return; }

Task one_then_other(Task one, Task other) {
  co_await one;
  co_await other;
}

/// Broadcasts one window within the host. A back end takes its list by reference, so this coroutine
/// owns the list for it.
Task broadcast_in(Backend& host, ByteList data, std::size_t root) {
  co_await host.broadcast(data, root);
}

}  // namespace

TieredBackend::TieredBackend(Hosts hosts, std::size_t group_rank, Tiers tiers, std::size_t chunk)
    : hosts_(std::move(hosts)),
      host_(hosts_.host_of[group_rank]),
      local_index_(hosts_.local_index_of[group_rank]),
      local_size_(hosts_.members_on[host_].size()),
      largest_host_(hosts_.most_members()),
      chunk_(chunk),
      tiers_(std::move(tiers)) {}

// A reduce-scatter in the host gives each rail its share of the host's partial totals. An allreduce
// along the rail turns those into totals, and an allgather in the host gives them to every rank.
Task TieredBackend::allreduce(Reduction reduction, const ByteList& input, const ByteList& output) {
  const std::size_t element = size_of(reduction.input);
  const std::size_t bytes = input.size() / element * size_of(reduction.accumulator());
  const std::size_t rails = rails_for(bytes);
  const std::size_t windows = windows_for(bytes, rails);
  const auto by_rail = [&](const ByteList& list, std::size_t window) {
    return list.share(window, windows, element).split(rails, element);
  };
  const Stages stages{
      [&](std::size_t window) { return reduce_in_host(reduction, by_rail(input, window), window); },
      [&](std::size_t window, std::size_t rail) {
        return tiers_.rails[rail]->allreduce(
            reduction.last_stage(largest_host_), partial(window, rail),
            output.share(window, windows, element).share(rail, rails, element));
      },
      [&](std::size_t window) { return gather_in_host(by_rail(output, window)); }};
  co_await overlap(stages, windows, rails);
}

// Rail i carries the blocks of the ranks with local index i, so each total ends where it belongs.
Task TieredBackend::reducescatter(Reduction reduction, Blocks blocks, const ByteList& output) {
  const std::size_t element = size_of(reduction.input);
  const std::size_t wide = size_of(reduction.accumulator());
  const std::size_t windows = windows_for(total_size(blocks) / element * wide, largest_host_);
  const Stages stages{
      [&](std::size_t window) {
        return reduce_in_host(reduction, blocks_by_rail(blocks, window, windows, element), window);
      },
      [&](std::size_t window, std::size_t rail) {
        Lists by_host = blocks_on(rail, blocks, window, windows, element);
        std::size_t offset = 0;
        for (ByteList& block : by_host) {
          block = partial(window, rail).slice(offset, block.size() / element * wide);
          offset += block.size();
        }
        return tiers_.rails[rail]->reducescatter(
            reduction.last_stage(largest_host_), std::move(by_host),
            rail == local_index_ ? output.share(window, windows, element) : ByteList());
      }};
  co_await overlap(stages, windows, largest_host_);
}

// The root's host learns the data first. Each rail then spreads a share of it to the other hosts.
Task TieredBackend::broadcast(const ByteList& data, std::size_t root) {
  const std::size_t rails = rails_for(data.size());
  const std::size_t windows = windows_for(data.size(), rails);
  Stages stages;
  stages.across = [&](std::size_t window, std::size_t rail) {
    return tiers_.rails[rail]->broadcast(data.share(window, windows, 1).share(rail, rails, 1),
                                         hosts_.host_of[root]);
  };
  if (host_ == hosts_.host_of[root]) {
    stages.before = [&](std::size_t window) {
      return broadcast_in(*tiers_.host, data.share(window, windows, 1),
                          hosts_.local_index_of[root]);
    };
  } else {
    stages.after = [&](std::size_t window) {
      return gather_in_host(data.share(window, windows, 1).split(rails, 1));
    };
  }
  co_await overlap(stages, windows, rails);
}

// The reverse of reducescatter(): along the rails first, and then in the host.
Task TieredBackend::allgather(const ByteList& input, Blocks blocks) {
  const std::size_t windows = windows_for(total_size(blocks), largest_host_);
  Stages stages;
  stages.across = [&](std::size_t window, std::size_t rail) {
    return tiers_.rails[rail]->allgather(
        rail == local_index_ ? input.share(window, windows, 1) : ByteList(),
        blocks_on(rail, blocks, window, windows, 1));
  };
  stages.after = [&](std::size_t window) {
    return gather_in_host(blocks_by_rail(blocks, window, windows, 1));
  };
  co_await overlap(stages, windows, largest_host_);
}

// Blocks go directly to their receivers. Each has only one, so relaying along the rails would save
// no network traffic.
Task TieredBackend::alltoall(std::span<const ByteList> outgoing,
                             std::span<const ByteList> incoming) {
  const Lists local_outgoing = local_part(outgoing);
  const Lists local_incoming = local_part(incoming);
  Lists remote_outgoing(outgoing.begin(), outgoing.end());
  Lists remote_incoming(incoming.begin(), incoming.end());
  for (const std::size_t group_rank : hosts_.members_on[host_]) {
    remote_outgoing[group_rank] = remote_incoming[group_rank] = {};
  }
  Task both = when_all(tiers_.all->alltoall(remote_outgoing, remote_incoming),
                       tiers_.host->alltoall(local_outgoing, local_incoming));
  co_await both;
}

Task TieredBackend::overlap(const Stages& stages, std::size_t windows, std::size_t rails) {
  for (std::size_t turn = 0; turn < windows + 2; ++turn) {
    const bool crosses = turn >= 1 && turn <= windows;
    Task both =
        when_all(crosses ? cross_on_own_rails(stages, turn - 1, rails) : nothing(),
                 one_then_other(stages.before && turn < windows ? stages.before(turn) : nothing(),
                                stages.after && turn >= 2 ? stages.after(turn - 2) : nothing()));
    co_await both;
  }
}

Task TieredBackend::cross_on_own_rails(const Stages& stages, std::size_t window,
                                       std::size_t rails) {
  std::vector<net::SlicePipeline*> pipelines;
  for (std::size_t rail = local_index_; rail < rails; rail += local_size_) {
    pipelines.push_back(stages.across(window, rail));
  }
  return net::SlicePipeline::run(std::move(pipelines));
}

std::size_t TieredBackend::rails_for(std::size_t bytes) const {
  return std::clamp<std::size_t>(bytes / std::min(kLeastOnRail, chunk_ / 4), 1, largest_host_);
}

std::size_t TieredBackend::windows_for(std::size_t bytes, std::size_t rails) const {
  return (bytes + chunk_ * rails - 1) / (chunk_ * rails);
}

Task TieredBackend::reduce_in_host(Reduction reduction, Lists by_rail, std::size_t window) {
  const auto widened = [&](const ByteList& list) {
    return list.size() / size_of(reduction.input) * size_of(reduction.accumulator());
  };
  const Lists terms = by_local_rank(by_rail);
  Partials& partials = partials_[window % partials_.size()];
  std::byte* next = partials.buffer.reserve(widened(terms[local_index_]));
  const ByteList output(next, widened(terms[local_index_]));
  partials.by_rail.resize(by_rail.size());
  for (std::size_t rail = local_index_; rail < by_rail.size(); rail += local_size_) {
    partials.by_rail[rail] = {next, widened(by_rail[rail])};
    next += widened(by_rail[rail]);
  }
  co_await tiers_.host->reducescatter(reduction.first_stage(largest_host_), terms, output);
}

Task TieredBackend::gather_in_host(Lists by_rail) {
  const Lists blocks = by_local_rank(by_rail);
  if (local_size_ > 1) co_await tiers_.host->allgather(blocks[local_index_], blocks);
}

TieredBackend::Lists TieredBackend::blocks_on(std::size_t rail, Blocks blocks, std::size_t window,
                                              std::size_t windows, std::size_t element) const {
  Lists by_host;
  for (const std::vector<std::size_t>& members : hosts_.members_on) {
    by_host.push_back(rail < members.size() ? blocks[members[rail]].share(window, windows, element)
                                            : ByteList());
  }
  return by_host;
}

TieredBackend::Lists TieredBackend::blocks_by_rail(Blocks blocks, std::size_t window,
                                                   std::size_t windows, std::size_t element) const {
  Lists by_rail;
  for (std::size_t rail = 0; rail < largest_host_; ++rail) {
    by_rail.push_back(concatenate(blocks_on(rail, blocks, window, windows, element)));
  }
  return by_rail;
}

TieredBackend::Lists TieredBackend::by_local_rank(const Lists& by_rail) const {
  Lists result(local_size_);
  for (std::size_t rail = 0; rail < by_rail.size(); ++rail) {
    result[rail % local_size_].append(by_rail[rail]);
  }
  return result;
}

TieredBackend::Lists TieredBackend::local_part(std::span<const ByteList> lists) const {
  Lists result;
  for (const std::size_t group_rank : hosts_.members_on[host_]) result.push_back(lists[group_rank]);
  return result;
}

}  // namespace roundel::tiered
