#include "ops/net/net_backend.hpp"

#include "ops/cpu/reduce.hpp"

namespace roundel::net {
namespace {

/// An alltoall serves fewer peers at a time rather than cut its messages shorter than this.
constexpr std::size_t kShortestCut = std::size_t{64} << 10;

void reduce_alone(Reduction reduction, const ByteList& input, const ByteList& output) {
  const std::byte* source = nullptr;
  cpu::reduce_lists(reduction, {&source, 1}, 0, {&input, 0}, {&output, 0}, {},
                    input.size() / size_of(reduction.input));
}

Task run_one(SlicePipeline* pipeline) { return SlicePipeline::run({pipeline}); }

Rail::Lists copy_of(Blocks blocks) { return {blocks.begin(), blocks.end()}; }

}  // namespace

NetBackend::NetBackend(Peers peers, std::size_t chunk)
    : me_(peers.group_rank()),
      members_(peers.group_size()),
      chunk_(std::min(chunk, Transport::kMaxMessage)),
      rail_(std::move(peers), chunk) {}

Task NetBackend::allreduce(Reduction reduction, const ByteList& input, const ByteList& output) {
  if (members_ == 1) co_return reduce_alone(reduction, input, output);
  co_await run_one(rail_.allreduce(reduction, input, output));
}

Task NetBackend::reducescatter(Reduction reduction, Blocks blocks, const ByteList& output) {
  if (members_ == 1) co_return reduce_alone(reduction, blocks[0], output);
  co_await run_one(rail_.reducescatter(reduction, copy_of(blocks), output));
}

Task NetBackend::broadcast(const ByteList& data, std::size_t root) {
  if (members_ > 1) co_await run_one(rail_.broadcast(data, root));
}

Task NetBackend::allgather(const ByteList& input, Blocks blocks) {
  if (members_ == 1) co_return input.copy_to(blocks[0], 0, input.size());
  co_await run_one(rail_.allgather(input, copy_of(blocks)));
}

// Each block goes straight to its receiver. Relaying them up a tree would save messages only where
// all are short, and no rank knows the sizes of the others' blocks.
Task NetBackend::alltoall(std::span<const ByteList> outgoing, std::span<const ByteList> incoming) {
  outgoing[me_].copy_to(incoming[me_], 0, outgoing[me_].size());
  const std::size_t batch = std::clamp<std::size_t>(chunk_ / kShortestCut, 1, members_);
  const std::size_t cut = chunk_ / batch;
  for (std::size_t nearest = 1; nearest < members_; nearest += batch) {
    // A rank sends to those after it and receives from those before, so that none is a hot spot.
    const std::size_t end = std::min(nearest + batch, members_);
    std::size_t length = 1;
    for (std::size_t offset = 0; offset < length; offset += cut) {
      for (std::size_t distance = nearest; distance < end; ++distance) {
        const std::size_t to = (me_ + distance) % members_;
        direct_.send(rail_.peers(), to, {&outgoing[to], offset, cut});
        length = std::max(length, outgoing[to].size());
      }
      for (std::size_t distance = nearest; distance < end; ++distance) {
        const std::size_t from = (me_ + members_ - distance) % members_;
        direct_.receive(rail_.peers(), from, {&incoming[from], offset, cut});
        length = std::max(length, incoming[from].size());
      }
      co_await direct_.finish();
    }
  }
}

}  // namespace roundel::net
