// Every algorithm here is a direct exchange: each member talks to each other, one slice at a time.
// That sends as few bytes as a ring does, in one hop, and lets an owner add terms in rank order.
//
// Sends are posted before receives. MPI asks leave to send a long message, and a receive gives it.
// The other way round, the peer would start its data before it had heard our request, its leave
// would queue behind that data, and the two directions of a link would take turns.
#include "ops/net/net_backend.hpp"

#include "ops/cpu/reduce.hpp"

namespace roundel::net {
namespace {

constexpr std::size_t kSmallLimit = std::size_t{32} << 10;

}  // namespace

NetBackend::NetBackend(Peers peers, std::size_t chunk)
    : peers_(std::move(peers)),
      me_(peers_.group_rank()),
      group_size_(peers_.group_size()),
      slice_(std::clamp(chunk / group_size_, kCacheLine, Transport::kMaxMessage) / kCacheLine *
             kCacheLine) {}

Task NetBackend::allreduce(Reduction reduction, const ByteList& input, const ByteList& output) {
  if (is_small(input.size())) {
    const std::vector<ByteList> copies(group_size_, input);
    co_await reducescatter(reduction, copies, output);
    co_return;
  }
  const std::vector<ByteList> terms = input.split(group_size_, size_of(reduction.input));
  const std::vector<ByteList> totals = output.split(group_size_, size_of(reduction.output));
  co_await reducescatter(reduction, terms, totals[me_]);
  co_await allgather(totals[me_], totals);
}

Task NetBackend::reducescatter(Reduction reduction, std::span<const ByteList> blocks,
                               const ByteList& output) {
  const std::size_t element = size_of(reduction.input);
  const std::size_t end = longest(blocks);
  std::vector<const std::byte*> sources(group_size_);
  for (std::size_t offset = 0; offset < end; offset += slice_) {
    const std::size_t length = blocks[me_].available(offset, slice_);
    send_slices(blocks, offset);
    for (std::size_t other = 0; other < group_size_ && length != 0; ++other) {
      if (other == me_) continue;
      std::byte* place = inbox_.reserve(group_size_ * slice_) + other * slice_;
      peers_.receive(other, {place, length});
      sources[other] = place;
    }
    co_await peers_.finish();
    cpu::reduce_lists(reduction, sources, me_, {&blocks[me_], offset / element},
                      {&output, offset / element}, {}, length / element);
  }
}

// The root deals out a part to each member, and the members swap parts, so that the root sends
// the data twice and not once for each member.
Task NetBackend::broadcast(const ByteList& data, std::size_t root) {
  const bool direct = group_size_ <= 3 || is_small(data.size());
  const std::vector<ByteList> parts =
      direct ? std::vector<ByteList>(group_size_, data) : data.split(group_size_, 1);
  std::vector<ByteList> outgoing = me_ == root ? parts : std::vector<ByteList>(group_size_);
  std::vector<ByteList> incoming(group_size_);
  incoming[root] = parts[me_];
  co_await alltoall(outgoing, incoming);
  if (direct) co_return;

  outgoing.assign(group_size_, parts[me_]);
  outgoing[root] = {};
  incoming = me_ == root ? std::vector<ByteList>(group_size_) : parts;
  co_await alltoall(outgoing, incoming);
}

Task NetBackend::allgather(const ByteList& input, std::span<const ByteList> blocks) {
  const std::vector<ByteList> copies(group_size_, input);
  co_await alltoall(copies, blocks);
}

Task NetBackend::alltoall(std::span<const ByteList> outgoing, std::span<const ByteList> incoming) {
  const std::size_t end = std::max(longest(outgoing), longest(incoming));
  std::vector<std::span<std::byte>> places(group_size_);
  for (std::size_t offset = 0; offset < end; offset += slice_) {
    send_slices(outgoing, offset);
    for (std::size_t other = 0; other < group_size_; ++other) {
      if (other == me_) continue;
      places[other] = buffer_of(incoming[other], offset, inbox_, other);
      if (!places[other].empty()) peers_.receive(other, places[other]);
    }
    outgoing[me_].copy_to(incoming[me_], offset, slice_);
    co_await peers_.finish();
    for (std::size_t other = 0; other < group_size_; ++other) {
      incoming[other].write(offset, places[other].size(), places[other].data());
    }
  }
}

bool NetBackend::is_small(std::size_t bytes) const {
  return bytes * (group_size_ - 1) <= kSmallLimit;
}

std::span<std::byte> NetBackend::buffer_of(const ByteList& list, std::size_t offset,
                                           Buffer& scratch, std::size_t group_rank) const {
  const std::size_t length = list.available(offset, slice_);
  if (length == 0) return {};
  const std::span<std::byte> run = list.run_at(offset);
  if (run.size() >= length) return run.first(length);
  return {scratch.reserve(group_size_ * slice_) + group_rank * slice_, length};
}

void NetBackend::send_slices(std::span<const ByteList> blocks, std::size_t offset) {
  // Starting after ourselves keeps the members from all sending to member 0 first.
  for (std::size_t distance = 1; distance < group_size_; ++distance) {
    const std::size_t other = (me_ + distance) % group_size_;
    const std::span<std::byte> place = buffer_of(blocks[other], offset, outbox_, other);
    if (place.empty()) continue;
    blocks[other].read(offset, place.size(), place.data());
    peers_.send(other, place);
  }
}

}  // namespace roundel::net
