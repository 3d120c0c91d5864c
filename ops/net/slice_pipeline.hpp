// Runs a schedule on data that is cut into slices, with two slices in each step at a time:
//
//              turn 0    turn 1    turn 2    turn 3    turn 4
//   slice 0    step 0 ...........  step 1 ...........  step 2
//   slice 1              step 0 ...........  step 1 ...........
//   slice 2                        step 0 ...........  step 1
//
// So one slice is summed while the others are on the network, and a step's latency is paid once for
// the whole data. Every member posts its messages in the same order, which is by turn, then from
// the oldest slice to the newest, and then by pipeline. That is why they can all have one tag.
#pragma once

#include <functional>

#include "ops/net/list_transfers.hpp"
#include "ops/net/pairwise_reduction.hpp"
#include "ops/net/schedule.hpp"

namespace roundel::net {

/// One slice of a collective's data. A plain value.
struct Slice {
  ByteList terms;         // this member's input to a reduction
  ByteList result;        // where totals go, and what the steps that do not reduce send and receive
  std::size_t count = 0;  // of elements, or of bytes if nothing is reduced
  /// The element at which each part begins, and then `count`. It is empty if the parts are even.
  std::vector<std::size_t> starts{};
  std::size_t first_in_result = 0;  // the element with which `result` begins
};

/// One collective at a time among a group, with the buffers and transfers of each of its steps.
/// Transport's threading rule applies.
class SlicePipeline {
 public:
  /// What a collective is to do. A plain value.
  struct Plan {
    std::span<const Step> steps;
    /// If this is set, the joining steps reduce what they receive. Otherwise every step only
    /// copies.
    std::optional<PairwiseReduction> reduction;
    std::size_t slices = 0;
    std::function<Slice(std::size_t)> make_slice;  // called once for each index, in order
  };

  explicit SlicePipeline(const Peers& peers) : peers_(&peers) {}

  /// Sets the collective that run() will carry out, and returns this pipeline.
  SlicePipeline* load(Plan plan);
  /// Runs pipelines side by side. Ranks that have several in common must list those in one order.
  static Task run(std::vector<SlicePipeline*> pipelines);

 private:
  static constexpr std::size_t kDepth = 2;  // slices in each step

  /// What a step holds of one slice that is in it.
  struct Stage {
    Buffer incoming_buffer;
    Buffer partial_buffer;
    ByteList incoming;  // the other half's partial totals of the kept parts, or each member's terms
    ByteList partial;   // both halves' together, which the next step reads
    ListTransfers transfers;
  };

  /// A list that has the elements of a slice from `first` on.
  struct Elements {
    const ByteList* list;
    std::size_t first;
    std::size_t size;  // of one, in bytes

    [[nodiscard]] ByteRange range(Interval elements) const {
      return {list, (elements.begin - first) * size, elements.size() * size};
    }
  };

  /// These two begin and end the step at `index` for the slice of that number.
  void post(std::size_t index, std::size_t number);
  void combine(std::size_t index, std::size_t number);
  [[nodiscard]] bool reduces(const Step& step) const { return plan_.reduction && !step.gathers; }
  [[nodiscard]] Interval elements_of(Interval parts, const Slice& slice) const;
  /// This half's partial totals, as the step at `index` begins.
  [[nodiscard]] Elements own_partial(std::size_t index, std::size_t number);
  [[nodiscard]] Elements result_of(const Slice& slice) const;
  Slice& slice_at(std::size_t number) { return slices_[number % (kDepth * plan_.steps.size())]; }
  Stage& stage_at(std::size_t index, std::size_t number) {
    return stages_[index * kDepth + number % kDepth];
  }

  const Peers* peers_;
  Plan plan_;
  /// How many of the first steps this member skips, because its leaf is nearer the root than
  /// others.
  std::size_t steps_lacked_ = 0;
  std::vector<const std::byte*> terms_;  // of a direct step, by member
  std::vector<Slice> slices_;            // those in flight, as a ring
  std::vector<Stage> stages_;
};

}  // namespace roundel::net
