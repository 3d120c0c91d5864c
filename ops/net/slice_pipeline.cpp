#include "ops/net/slice_pipeline.hpp"

namespace roundel::net {

SlicePipeline* SlicePipeline::load(Plan plan) {
  plan_ = std::move(plan);
  steps_lacked_ = plan_.steps.front().gathers ? 0 : plan_.steps.front().level;
  slices_.resize(std::max(slices_.size(), kDepth * plan_.steps.size()));
  stages_.resize(slices_.size());
  return this;
}

Task SlicePipeline::run(std::vector<SlicePipeline*> pipelines) {
  std::size_t steps = 0;
  std::size_t slices = 0;
  for (const SlicePipeline* pipeline : pipelines) {
    steps = std::max(steps, pipeline->steps_lacked_ + pipeline->plan_.steps.size());
    slices = std::max(slices, pipeline->plan_.slices);
  }
  for (std::size_t turn = 0; turn < slices + kDepth * steps; ++turn) {
    // In each turn, every slice that has been in a step for kDepth turns moves on to the next.
    for (std::size_t number = turn - kDepth * std::min(turn / kDepth, steps);
         number <= turn && number < slices; number += kDepth) {
      for (SlicePipeline* pipeline : pipelines) {
        const Plan& plan = pipeline->plan_;
        const std::size_t behind = (turn - number) / kDepth;
        if (number >= plan.slices || behind < pipeline->steps_lacked_) continue;
        const std::size_t next = behind - pipeline->steps_lacked_;
        if (next == 0) {
          pipeline->slice_at(number) = plan.make_slice(number);
        } else if (next <= plan.steps.size()) {
          co_await pipeline->stage_at(next - 1, number).transfers.finish();
          if (pipeline->reduces(plan.steps[next - 1])) pipeline->combine(next - 1, number);
        }
        if (next < plan.steps.size()) pipeline->post(next, number);
      }
    }
  }
}

void SlicePipeline::post(std::size_t index, std::size_t number) {
  const Step& step = plan_.steps[index];
  const Slice& slice = slice_at(number);
  Stage& stage = stage_at(index, number);
  Elements source = result_of(slice);
  Elements destination = source;
  std::size_t stride = 0;  // from one peer's place in the destination to the next one's
  if (reduces(step)) {
    const Interval kept = elements_of(step.kept, slice);
    source = own_partial(index, number);
    destination = {&stage.incoming, kept.begin,
                   plan_.reduction->element_size(step.is_direct ? 1 : step.other_half.size())};
    std::size_t bytes = kept.size() * destination.size;
    if (step.is_direct) bytes = (stride = bytes) * peers_->group_size();
    stage.incoming.clear();
    stage.incoming.append(stage.incoming_buffer.reserve(bytes), bytes);
  }
  for (const auto& [peer, parts] : step.sends) {
    stage.transfers.send(*peers_, peer, source.range(elements_of(parts, slice)));
  }
  for (const auto& [peer, parts] : step.receives) {
    ByteRange range = destination.range(elements_of(parts, slice));
    range.offset += peer * stride;
    stage.transfers.receive(*peers_, peer, range);
  }
}

void SlicePipeline::combine(std::size_t index, std::size_t number) {
  const Step& step = plan_.steps[index];
  const Slice& slice = slice_at(number);
  Stage& stage = stage_at(index, number);
  const Interval kept = elements_of(step.kept, slice);
  const std::size_t terms = step.own_half.size() + step.other_half.size();
  const Elements own = own_partial(index, number);
  Elements output = result_of(slice);
  if (terms < peers_->group_size()) {
    output = {&stage.partial, kept.begin, plan_.reduction->element_size(terms)};
    stage.partial.clear();
    stage.partial.append(stage.partial_buffer.reserve(kept.size() * output.size),
                         kept.size() * output.size);
  }
  for (Interval rest = kept; rest.size() > 0;) {
    const std::span<std::byte> from = own.list->run_at(own.range(rest).offset);
    const std::span<std::byte> to = output.list->run_at(output.range(rest).offset);
    const std::size_t run =
        std::min({from.size() / own.size, to.size() / output.size, rest.size()});
    const std::byte* const incoming = stage.incoming_buffer.data();
    const std::size_t done = rest.begin - kept.begin;
    if (step.is_direct) {
      terms_.resize(peers_->group_size());
      for (std::size_t member = 0; member < terms_.size(); ++member) {
        terms_[member] = incoming + (member * kept.size() + done) * own.size;
      }
      terms_[peers_->group_rank()] = from.data();
      plan_.reduction->combine_all(terms_, to.data(), run);
    } else {
      const std::size_t others = step.other_half.size();
      PairwiseReduction::Partial first{from.data(), step.own_half.size()};
      PairwiseReduction::Partial second{incoming + done * plan_.reduction->element_size(others),
                                        others};
      if (step.other_half.begin < step.own_half.begin) std::swap(first, second);
      plan_.reduction->combine(first, second, to.data(), run);
    }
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
  const std::size_t size = plan_.reduction->element_size(plan_.steps[index].own_half.size());
  if (index == 0) return {&slice.terms, 0, size};
  return {&stage_at(index - 1, number).partial,
          elements_of(plan_.steps[index - 1].kept, slice).begin, size};
}

SlicePipeline::Elements SlicePipeline::result_of(const Slice& slice) const {
  return {&slice.result, slice.first_in_result,
          plan_.reduction ? plan_.reduction->element_size(peers_->group_size()) : 1};
}

}  // namespace roundel::net
