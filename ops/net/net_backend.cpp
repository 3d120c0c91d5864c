#include "ops/net/net_backend.hpp"

#include "ops/cpu/reduce.hpp"

namespace roundel::net {
namespace {

/// An alltoall serves fewer peers at a time rather than cut its messages shorter than this.
constexpr std::size_t kShortestCut = std::size_t{64} << 10;

Task reduce_alone(Reduction reduction, const ByteList& input, const ByteList& output) {
  const std::byte* source = nullptr;
  cpu::reduce_lists(reduction, {&source, 1}, 0, {&input, 0}, {&output, 0}, {},
                    input.size() / size_of(reduction.input));
  co_return;
}

}  // namespace

NetBackend::NetBackend(Peers peers, std::size_t chunk)
    : peers_(std::move(peers)),
      me_(peers_.group_rank()),
      members_(peers_.group_size()),
      chunk_(std::min(chunk, Transport::kMaxMessage)) {}

Task NetBackend::allreduce(Reduction reduction, const ByteList& input, const ByteList& output) {
  if (members_ == 1) return reduce_alone(reduction, input, output);
  const Algorithm how = choose_algorithm(Collective::kAllreduce, input.size(), members_, chunk_);
  return pipeline_.run(peers_, schedule_for(Collective::kAllreduce, how.halvings),
                       PairwiseReduction(reduction, members_), how.slices,
                       [&input, &output, reduction, how](std::size_t index) {
                         Slice slice{input.share(index, how.slices, size_of(reduction.input)),
                                     output.share(index, how.slices, size_of(reduction.output))};
                         slice.count = slice.terms.size() / size_of(reduction.input);
                         return slice;
                       });
}

Task NetBackend::reducescatter(Reduction reduction, Blocks blocks, const ByteList& output) {
  if (members_ == 1) return reduce_alone(reduction, blocks[0], output);
  const Algorithm how =
      choose_algorithm(Collective::kReducescatter, total_size(blocks), members_, chunk_);
  const Schedule& steps = schedule_for(Collective::kReducescatter, how.halvings);
  const auto make_slice = [=, this, &output, own = steps.back().kept](std::size_t index) {
    Slice slice;
    slice.terms =
        slice_of_blocks(blocks, index, how.slices, size_of(reduction.input), slice.starts);
    slice.result = output.share(index, how.slices, size_of(reduction.output));
    slice.first_in_result = slice.starts[own.begin];
    return slice;
  };
  return pipeline_.run(peers_, steps, PairwiseReduction(reduction, members_), how.slices,
                       make_slice);
}

// With no halving this is a binomial tree. Otherwise it is a scatter, and then an allgather.
Task NetBackend::broadcast(const ByteList& data, std::size_t root) {
  if (members_ == 1) co_return;
  const Algorithm how = choose_algorithm(Collective::kBroadcast, data.size(), members_, chunk_);
  Schedule steps = schedule_for(Collective::kBroadcast, how.halvings);
  keep_what_spreads_from(root, steps);
  const SlicePipeline::MakeSlice make_slice = [&](std::size_t index) {
    Slice slice{{}, data.share(index, how.slices, 1)};
    slice.count = slice.result.size();
    return slice;
  };
  co_await pipeline_.run(peers_, steps, std::nullopt, how.slices, make_slice);
}

Task NetBackend::allgather(const ByteList& input, Blocks blocks) {
  const Algorithm how =
      choose_algorithm(Collective::kAllgather, total_size(blocks), members_, chunk_);
  if (how.is_direct) {
    const std::vector<ByteList> copies(members_, input);
    co_await alltoall(copies, blocks);
    co_return;
  }
  const SlicePipeline::MakeSlice make_slice = [&](std::size_t index) {
    const ByteList own = input.share(index, how.slices, 1);
    own.copy_to(blocks[me_].share(index, how.slices, 1), 0, own.size());
    Slice slice;
    slice.result = slice_of_blocks(blocks, index, how.slices, 1, slice.starts);
    return slice;
  };
  co_await pipeline_.run(peers_, schedule_for(Collective::kAllgather, how.halvings), std::nullopt,
                         how.slices, make_slice);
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
        direct_.send(peers_, to, {&outgoing[to], offset, cut});
        length = std::max(length, outgoing[to].size());
      }
      for (std::size_t distance = nearest; distance < end; ++distance) {
        const std::size_t from = (me_ + members_ - distance) % members_;
        direct_.receive(peers_, from, {&incoming[from], offset, cut});
        length = std::max(length, incoming[from].size());
      }
      co_await direct_.finish();
    }
  }
}

const Schedule& NetBackend::schedule_for(Collective collective, std::size_t halvings) {
  Schedule& steps = schedules_[{collective, halvings}];
  if (!steps.empty()) return steps;
  if (collective != Collective::kAllgather) steps = joining_steps(members_, me_, halvings);
  if (collective == Collective::kReducescatter) return steps;
  for (Step& step : gathering_steps(members_, me_, halvings)) steps.push_back(std::move(step));
  return steps;
}

ByteList NetBackend::slice_of_blocks(Blocks blocks, std::size_t index, std::size_t slices,
                                     std::size_t element, std::vector<std::size_t>& starts) {
  while (owners_.size() < members_) owners_.push_back(owner_of(owners_.size(), members_));
  ByteList all;
  starts.assign(1, 0);
  for (const std::size_t owner : owners_) {
    all.append(blocks[owner].share(index, slices, element));
    starts.push_back(all.size() / element);
  }
  return all;
}

}  // namespace roundel::net
