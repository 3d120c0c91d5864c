// Runs a schedule on data that is cut into slices, with two slices in each step at a time:
//
//              turn 0    turn 1    turn 2    turn 3    turn 4
//   slice 0    step 0 ...........  step 1 ...........  step 2
//   slice 1              step 0 ...........  step 1 ...........
//   slice 2                        step 0 ...........  step 1
//
// So one slice is summed while the others are on the network, and a step's latency is paid once for
// the whole data. Every member posts its messages in the same order, which is by turn and then from
// the oldest slice to the newest. That is why they can all have one tag.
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

/// The buffers and transfers of each step. One run at a time; Transport's threading rule applies.
class SlicePipeline {
 public:
  /// Makes the slice of the given index. It is called once for each, in order.
  using MakeSlice = std::function<Slice(std::size_t)>;

  /// With a `reduction`, the steps that join combine what they receive. Otherwise all only copy.
  Task run(const Peers& peers, const Schedule& steps, std::optional<PairwiseReduction> reduction,
           std::size_t slices, MakeSlice make_slice);

 private:
  static constexpr std::size_t kDepth = 2;  // slices in each step

  /// What a step holds of one slice that is in it.
  struct Stage {
    Buffer incoming_buffer;
    Buffer partial_buffer;
    ByteList incoming;  // the other half's partial totals of the kept parts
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
  [[nodiscard]] bool reduces(const Step& step) const { return reduction_ && !step.gathers; }
  [[nodiscard]] Interval elements_of(Interval parts, const Slice& slice) const;
  /// This half's partial totals, as the step at `index` begins.
  [[nodiscard]] Elements own_partial(std::size_t index, std::size_t number);
  [[nodiscard]] Elements result_of(const Slice& slice) const;
  Slice& slice_at(std::size_t number) { return slices_[number % (kDepth * steps_.size())]; }
  Stage& stage_at(std::size_t index, std::size_t number) {
    return stages_[index * kDepth + number % kDepth];
  }

  const Peers* peers_ = nullptr;
  std::span<const Step> steps_;
  std::optional<PairwiseReduction> reduction_;
  std::vector<Slice> slices_;  // those in flight, as a ring
  std::vector<Stage> stages_;
};

}  // namespace roundel::net
