#include "ops/net/rail.hpp"

namespace roundel::net {
namespace {

Load load_of(const Reduction& reduction, std::size_t bytes) {
  return {bytes, size_of(reduction.accumulator()) / size_of(reduction.input)};
}

}  // namespace

Rail::Rail(Peers peers, std::size_t chunk)
    : peers_(std::move(peers)),
      me_(peers_.group_rank()),
      members_(peers_.group_size()),
      chunk_(chunk) {}

SlicePipeline* Rail::allreduce(Reduction reduction, ByteList input, ByteList output) {
  constexpr Collective kKind = Collective::kAllreduce;
  const Algorithm how = choose_algorithm(kKind, load_of(reduction, input.size()), members_, chunk_);
  auto make_slice = [=, input = std::move(input), output = std::move(output)](std::size_t index) {
    Slice slice{input.share(index, how.slices, size_of(reduction.input)),
                output.share(index, how.slices, size_of(reduction.output))};
    slice.count = slice.terms.size() / size_of(reduction.input);
    return slice;
  };
  return pipeline_.load({schedule_for(kKind, how), PairwiseReduction(reduction, members_),
                         how.slices, std::move(make_slice)});
}

SlicePipeline* Rail::reducescatter(Reduction reduction, Lists blocks, ByteList output) {
  constexpr Collective kKind = Collective::kReducescatter;
  const Algorithm how =
      choose_algorithm(kKind, load_of(reduction, total_size(blocks)), members_, chunk_);
  const Schedule& steps = schedule_for(kKind, how);
  auto make_slice = [=, this, blocks = std::move(blocks), output = std::move(output),
                     own = steps.back().kept](std::size_t index) {
    Slice slice;
    slice.terms =
        slice_of_blocks(blocks, index, how.slices, size_of(reduction.input), slice.starts);
    slice.result = output.share(index, how.slices, size_of(reduction.output));
    slice.first_in_result = slice.starts[own.begin];
    return slice;
  };
  return pipeline_.load(
      {steps, PairwiseReduction(reduction, members_), how.slices, std::move(make_slice)});
}

// With no halving this is a binomial tree. Otherwise it is a scatter, and then an allgather.
SlicePipeline* Rail::broadcast(ByteList data, std::size_t root) {
  const Algorithm how = choose_algorithm(Collective::kBroadcast, {data.size()}, members_, chunk_);
  from_root_ = schedule_for(Collective::kBroadcast, how);
  keep_what_spreads_from(root, from_root_);
  auto make_slice = [how, data = std::move(data)](std::size_t index) {
    Slice slice{{}, data.share(index, how.slices, 1)};
    slice.count = slice.result.size();
    return slice;
  };
  return pipeline_.load({from_root_, std::nullopt, how.slices, std::move(make_slice)});
}

SlicePipeline* Rail::allgather(ByteList input, Lists blocks) {
  constexpr Collective kKind = Collective::kAllgather;
  const Algorithm how = choose_algorithm(kKind, {total_size(blocks)}, members_, chunk_);
  auto make_slice = [this, how, input = std::move(input),
                     blocks = std::move(blocks)](std::size_t index) {
    const ByteList own = input.share(index, how.slices, 1);
    own.copy_to(blocks[me_].share(index, how.slices, 1), 0, own.size());
    Slice slice;
    slice.result = slice_of_blocks(blocks, index, how.slices, 1, slice.starts);
    return slice;
  };
  return pipeline_.load(
      {schedule_for(kKind, how), std::nullopt, how.slices, std::move(make_slice)});
}

const Schedule& Rail::schedule_for(Collective collective, const Algorithm& how) {
  Schedule& steps = schedules_[{collective, how.halvings, how.is_direct}];
  if (!steps.empty()) return steps;
  const auto append = [&](bool gathers) {
    const auto make = gathers ? gathering_steps : joining_steps;
    const Schedule more = how.is_direct ? Schedule{direct_step(members_, me_, gathers)}
                                        : make(members_, me_, how.halvings);
    steps.insert(steps.end(), more.begin(), more.end());
  };
  if (collective != Collective::kAllgather) append(false);
  if (collective != Collective::kReducescatter) append(true);
  return steps;
}

ByteList Rail::slice_of_blocks(const Lists& blocks, std::size_t index, std::size_t slices,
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
