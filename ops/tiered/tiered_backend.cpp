#include "ops/tiered/tiered_backend.hpp"

namespace roundel::tiered {
namespace {

ByteList concatenate(std::span<const ByteList> lists) {
  ByteList result;
  for (const ByteList& list : lists) result.append(list);
  return result;
}

/// Lays out one list in `buffer` for each of `models`. Each has as many elements as its model, but
/// of `element` bytes in place of `model_element`. No data is copied.
std::vector<ByteList> allocate_like(std::span<const ByteList> models, std::size_t model_element,
                                    std::size_t element, Buffer& buffer) {
  std::byte* next = buffer.reserve(concatenate(models).size() / model_element * element);
  std::vector<ByteList> result;
  for (const ByteList& model : models) {
    result.emplace_back(next, model.size() / model_element * element);
    next += result.back().size();
  }
  return result;
}

}  // namespace

TieredBackend::TieredBackend(Hosts hosts, std::size_t group_rank, Tiers tiers, std::size_t chunk)
    : hosts_(std::move(hosts)),
      host_(hosts_.host_of[group_rank]),
      local_index_(hosts_.local_index_of[group_rank]),
      local_size_(hosts_.members_on[host_].size()),
      largest_host_(hosts_.most_members()),
      rails_(hosts_.fewest_members()),
      tiers_(std::move(tiers)),
      chunk_(chunk) {}

// Hierarchical allreduce, one *window* of the input at a time:
//   1. A reduce-scatter within the host gives each rail its share of the host's partial totals.
//   2. An allreduce along each rail turns those into totals.
//   3. An allgather within the host gives every rank all the totals.
Task TieredBackend::allreduce(Reduction reduction, const ByteList& input, const ByteList& output) {
  const std::size_t element = size_of(reduction.input);
  const std::size_t wide = size_of(reduction.accumulator());
  const std::size_t window = std::max<std::size_t>(chunk_ / wide, 1) * rails_ * element;
  for (std::size_t offset = 0; offset < input.size(); offset += window) {
    std::vector<ByteList> terms = input.slice(offset, window).split(rails_, element);
    std::vector<ByteList> totals = output.slice(offset, window).split(rails_, element);
    terms.resize(local_size_);
    totals.resize(local_size_);
    const std::size_t bytes = terms[local_index_].size() / element * wide;
    const ByteList partial(partials_.reserve(bytes), bytes);

    co_await tiers_.host->reducescatter(reduction.first_stage(largest_host_), terms, partial);
    if (tiers_.rail) {
      co_await tiers_.rail->allreduce(reduction.last_stage(largest_host_), partial,
                                      totals[local_index_]);
    }
    co_await tiers_.host->allgather(totals[local_index_], totals);
  }
}

// For each window: reduce to the host's leader, reduce-scatter among the leaders, and scatter
// within the host.
Task TieredBackend::reducescatter(Reduction reduction, Blocks blocks, const ByteList& output) {
  const std::size_t element = size_of(reduction.input);
  const std::size_t wide = size_of(reduction.accumulator());
  const std::size_t window = std::max<std::size_t>(chunk_ / wide / blocks.size(), 1) * element;
  const std::size_t end = longest(blocks);
  for (std::size_t offset = 0; offset < end; offset += window) {
    std::vector<ByteList> windows;
    for (const ByteList& block : blocks) windows.push_back(block.slice(offset, window));
    const std::vector<ByteList> by_host = concatenate_by_host(windows);
    std::vector<ByteList> terms(local_size_);
    terms[0] = concatenate(by_host);
    std::vector<ByteList> partials;
    std::vector<ByteList> totals(local_size_);
    if (is_leader()) {
      partials = allocate_like(by_host, element, wide, partials_);
      totals = allocate_like(local_part(windows), element, element, totals_);
    }
    const ByteList all_partials = concatenate(partials);
    const ByteList all_totals = concatenate(totals);
    std::vector<ByteList> incoming(local_size_);
    incoming[0] = output.slice(offset, window);

    co_await tiers_.host->reducescatter(reduction.first_stage(largest_host_), terms, all_partials);
    if (is_leader()) {
      co_await tiers_.rail->reducescatter(reduction.last_stage(largest_host_), partials,
                                          all_totals);
    }
    co_await tiers_.host->alltoall(totals, incoming);
  }
}

// Broadcast within the root's host, then among the leaders, and then within the other hosts.
Task TieredBackend::broadcast(const ByteList& data, std::size_t root) {
  const std::size_t root_host = hosts_.host_of[root];
  if (host_ == root_host) co_await tiers_.host->broadcast(data, hosts_.local_index_of[root]);
  if (is_leader()) co_await tiers_.rail->broadcast(data, root_host);
  if (host_ != root_host) co_await tiers_.host->broadcast(data, 0);
}

// Allgather within the host, allgather among the leaders, and then broadcast the other hosts'
// blocks within the host.
Task TieredBackend::allgather(const ByteList& input, Blocks blocks) {
  const std::vector<ByteList> local = local_part(blocks);
  std::vector<ByteList> by_host = concatenate_by_host(blocks);
  co_await tiers_.host->allgather(input, local);
  if (is_leader()) co_await tiers_.rail->allgather(by_host[host_], by_host);
  by_host[host_] = {};
  const ByteList remote = concatenate(by_host);
  co_await tiers_.host->broadcast(remote, 0);
}

// Blocks go directly to their receivers. Each has only one, so relaying through the leaders would
// save no network traffic.
Task TieredBackend::alltoall(std::span<const ByteList> outgoing,
                             std::span<const ByteList> incoming) {
  const std::vector<ByteList> local_outgoing = local_part(outgoing);
  const std::vector<ByteList> local_incoming = local_part(incoming);
  std::vector<ByteList> remote_outgoing(outgoing.begin(), outgoing.end());
  std::vector<ByteList> remote_incoming(incoming.begin(), incoming.end());
  for (const std::size_t group_rank : hosts_.members_on[host_]) {
    remote_outgoing[group_rank] = remote_incoming[group_rank] = {};
  }
  co_await tiers_.host->alltoall(local_outgoing, local_incoming);
  co_await tiers_.all->alltoall(remote_outgoing, remote_incoming);
}

std::vector<ByteList> TieredBackend::local_part(std::span<const ByteList> lists) const {
  std::vector<ByteList> result;
  for (const std::size_t group_rank : hosts_.members_on[host_]) result.push_back(lists[group_rank]);
  return result;
}

std::vector<ByteList> TieredBackend::concatenate_by_host(std::span<const ByteList> lists) const {
  std::vector<ByteList> result(hosts_.members_on.size());
  for (std::size_t group_rank = 0; group_rank < lists.size(); ++group_rank) {
    result[hosts_.host_of[group_rank]].append(lists[group_rank]);
  }
  return result;
}

}  // namespace roundel::tiered
