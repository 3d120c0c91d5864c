// Every algorithm here is a direct (all-pairs) exchange: each rank sends to every other rank, one
// *slice* of at most slice_ bytes at a time. That sends as few bytes as a ring does, takes one hop
// instead of N - 1, and lets the owner of a block add its terms in rank order.
//
// Sends are posted before receives. Large messages use MPI's rendezvous protocol: the sender sends
// a request-to-send, and data flows only once the receiver has replied clear-to-send. If receives
// came first, a peer could start sending data before it had seen our request. Its reply would then
// queue behind that data, and the two directions of a network link would take turns.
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

// Reduce-scatter + allgather, in which each rank sends 2 (N - 1) / N times the input's size. A
// small input takes a single phase instead: each rank sends all of it to every peer, and reduces it
// all.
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

Task NetBackend::reducescatter(Reduction reduction, Blocks blocks, const ByteList& output) {
  const std::size_t element = size_of(reduction.input);
  const std::size_t end = longest(blocks);
  std::vector<const std::byte*> sources(group_size_);
  for (std::size_t offset = 0; offset < end; offset += slice_) {
    const std::size_t length = blocks[me_].available(offset, slice_);
    send_slices(blocks, offset);
    for (std::size_t other = 0; other < group_size_ && length != 0; ++other) {
      if (other == me_) continue;
      std::byte* buffer = receive_scratch_.reserve(group_size_ * slice_) + other * slice_;
      peers_.receive(other, {buffer, length});
      sources[other] = buffer;
    }
    co_await peers_.finish();
    cpu::reduce_lists(reduction, sources, me_, {&blocks[me_], offset / element},
                      {&output, offset / element}, {}, length / element);
  }
}

// Scatter + allgather: the root sends one part to each rank, and the ranks then exchange their
// parts. So the root sends the data about twice, instead of once for each rank. With few ranks or
// little data, the root sends all of it directly.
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

Task NetBackend::allgather(const ByteList& input, Blocks blocks) {
  const std::vector<ByteList> copies(group_size_, input);
  co_await alltoall(copies, blocks);
}

Task NetBackend::alltoall(std::span<const ByteList> outgoing, std::span<const ByteList> incoming) {
  const std::size_t end = std::max(longest(outgoing), longest(incoming));
  std::vector<std::span<std::byte>> buffers(group_size_);
  for (std::size_t offset = 0; offset < end; offset += slice_) {
    send_slices(outgoing, offset);
    for (std::size_t other = 0; other < group_size_; ++other) {
      if (other == me_) continue;
      buffers[other] = buffer_of(incoming[other], offset, receive_scratch_, other);
      if (!buffers[other].empty()) peers_.receive(other, buffers[other]);
    }
    outgoing[me_].copy_to(incoming[me_], offset, slice_);
    co_await peers_.finish();
    for (std::size_t other = 0; other < group_size_; ++other) {
      incoming[other].write(offset, buffers[other].size(), buffers[other].data());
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
  // Each rank starts with its successor, so that they do not all send to group rank 0 first.
  for (std::size_t distance = 1; distance < group_size_; ++distance) {
    const std::size_t other = (me_ + distance) % group_size_;
    const std::span<std::byte> buffer = buffer_of(blocks[other], offset, send_scratch_, other);
    if (buffer.empty()) continue;
    blocks[other].read(offset, buffer.size(), buffer.data());
    peers_.send(other, buffer);
  }
}

}  // namespace roundel::net
