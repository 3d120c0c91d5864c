// The arithmetic of a reduction whose terms are combined two at a time, up a tree.
#pragma once

#include "ops/cpu/reduce.hpp"

namespace roundel::net {

/// A Reduction, split into the joins of the tree in schedule.hpp. Partial totals are kept in the
/// reduction's accumulator, so a half type is rounded only once. A plain value.
class PairwiseReduction {
 public:
  /// The combination of some consecutive terms. That of one term is the term itself, unscaled.
  struct Partial {
    const std::byte* data;
    std::size_t terms;
  };

  PairwiseReduction(const Reduction& reduction, std::size_t terms);

  /// The size of an element in a Partial of so many terms. That of all of them is the result.
  [[nodiscard]] std::size_t element_size(std::size_t terms) const;

  /// Combines `count` elements. `output` may be one of the two, if its elements are no larger.
  void combine(Partial first, Partial second, std::byte* output, std::size_t count) const;
  /// The same for all the terms at once.
  void combine_all(cpu::Sources terms, std::byte* output, std::size_t count) const;

 private:
  /// Combines one block of `terms`, at byte `offset` of each, into `output` if there are several.
  Partial total_of(cpu::Sources terms, std::size_t offset, std::size_t count,
                   std::byte* output) const;
  void combine_with_one_term(Partial first, Partial second, std::byte* output,
                             std::size_t count) const;
  [[nodiscard]] Reduction stage_for(std::size_t terms) const;

  std::size_t terms_;
  Reduction whole_;
  Reduction first_;
  Reduction last_;
};

}  // namespace roundel::net
