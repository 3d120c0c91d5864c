#include "ops/net/slice_pipeline.hpp"

namespace roundel::net {

Task SlicePipeline::run(const Peers& peers, const Schedule& steps,
                        std::optional<PairwiseReduction> reduction, std::size_t slices,
                        MakeSlice make_slice) {
  peers_ = &peers;
  steps_ = steps;
  reduction_ = reduction;
  slices_.resize(std::max(slices_.size(), kDepth * steps.size()));
  stages_.resize(slices_.size());
  // A member whose leaf is nearer the root lacks the first step, which only shifts all its turns.
  for (std::size_t turn = 0; turn < slices + kDepth * steps.size(); ++turn) {
    for (std::size_t next = std::min(turn / kDepth, steps.size()); next > 0; --next) {
      const std::size_t number = turn - kDepth * next;
      if (number >= slices) break;
      co_await stage_at(next - 1, number).transfers.finish();
      if (reduces(steps[next - 1])) combine(next - 1, number);
      if (next < steps.size()) post(next, number);
    }
    if (turn >= slices) continue;
    slice_at(turn) = make_slice(turn);
    post(0, turn);
  }
}

void SlicePipeline::post(std::size_t index, std::size_t number) {
  const Step& step = steps_[index];
  const Slice& slice = slice_at(number);
  Stage& stage = stage_at(index, number);
  Elements source = result_of(slice);
  Elements destination = source;
  if (reduces(step)) {
    const Interval kept = elements_of(step.kept, slice);
    source = own_partial(index, number);
    destination = {&stage.incoming, kept.begin, reduction_->element_size(step.other_half.size())};
    stage.incoming.clear();
    stage.incoming.append(stage.incoming_buffer.reserve(kept.size() * destination.size),
                          kept.size() * destination.size);
  }
  for (const auto& [peer, parts] : step.sends) {
    stage.transfers.send(*peers_, peer, source.range(elements_of(parts, slice)));
  }
  for (const auto& [peer, parts] : step.receives) {
    stage.transfers.receive(*peers_, peer, destination.range(elements_of(parts, slice)));
  }
}

void SlicePipeline::combine(std::size_t index, std::size_t number) {
  const Step& step = steps_[index];
  const Slice& slice = slice_at(number);
  Stage& stage = stage_at(index, number);
  const Interval kept = elements_of(step.kept, slice);
  const std::size_t terms = step.own_half.size() + step.other_half.size();
  const Elements own = own_partial(index, number);
  Elements output = result_of(slice);
  if (terms < peers_->group_size()) {
    output = {&stage.partial, kept.begin, reduction_->element_size(terms)};
    stage.partial.clear();
    stage.partial.append(stage.partial_buffer.reserve(kept.size() * output.size),
                         kept.size() * output.size);
  }
  PairwiseReduction::Partial theirs{stage.incoming_buffer.data(), step.other_half.size()};
  for (Interval rest = kept; rest.size() > 0;) {
    const std::span<std::byte> from = own.list->run_at(own.range(rest).offset);
    const std::span<std::byte> to = output.list->run_at(output.range(rest).offset);
    const std::size_t run =
        std::min({from.size() / own.size, to.size() / output.size, rest.size()});
    const PairwiseReduction::Partial ours{from.data(), step.own_half.size()};
    const bool is_first = step.own_half.begin < step.other_half.begin;
    reduction_->combine(is_first ? ours : theirs, is_first ? theirs : ours, to.data(), run);
    theirs.data += run * reduction_->element_size(theirs.terms);
    rest.begin += run;
  }
}

Interval SlicePipeline::elements_of(Interval parts, const Slice& slice) const {
  if (!slice.starts.empty()) return {slice.starts[parts.begin], slice.starts[parts.end]};
  const std::size_t members = peers_->group_size();
  return {parts.begin * slice.count / members, parts.end * slice.count / members};
}

SlicePipeline::Elements SlicePipeline::own_partial(std::size_t index, std::size_t number) {
  const Slice& slice = slice_at(number);
  const std::size_t size = reduction_->element_size(steps_[index].own_half.size());
  if (index == 0) return {&slice.terms, 0, size};
  return {&stage_at(index - 1, number).partial, elements_of(steps_[index - 1].kept, slice).begin,
          size};
}

SlicePipeline::Elements SlicePipeline::result_of(const Slice& slice) const {
  return {&slice.result, slice.first_in_result,
          reduction_ ? reduction_->element_size(peers_->group_size()) : 1};
}

}  // namespace roundel::net
