#include "ops/net/pairwise_reduction.hpp"

#include <array>

#include "ops/net/schedule.hpp"

namespace roundel::net {
namespace {

/// Scratch space for partial totals. It is small, so that they stay in the L1 cache.
using Block = std::array<std::byte, 4096>;

}  // namespace

// The largest partial total is that of the root's first half.
PairwiseReduction::PairwiseReduction(const Reduction& reduction, std::size_t terms)
    : terms_(terms),
      whole_(reduction),
      first_(reduction.first_stage(first_half_of(terms))),
      last_(reduction.last_stage(first_half_of(terms))) {}

std::size_t PairwiseReduction::element_size(std::size_t terms) const {
  if (terms == 1) return size_of(whole_.input);
  return size_of(terms == terms_ ? whole_.output : first_.output);
}

Reduction PairwiseReduction::stage_for(std::size_t terms) const {
  if (terms == terms_) return terms == 2 ? whole_ : last_;
  return terms == 2 ? first_ : Reduction{first_.output, first_.output, whole_.combine};
}

void PairwiseReduction::combine(Partial first, Partial second, std::byte* output,
                                std::size_t count) const {
  if (first.terms > 1 && second.terms == 1 && !first_.is_plain()) {
    return combine_with_one_term(first, second, output, count);
  }
  cpu::reduce(stage_for(first.terms + second.terms), std::array{first.data, second.data}, output,
              {}, count);
}

void PairwiseReduction::combine_all(cpu::Sources terms, std::byte* output,
                                    std::size_t count) const {
  const std::size_t block = terms_ == 2 ? count : sizeof(Block) / size_of(first_.output);
  for (std::size_t done = 0; done < count; done += block) {
    total_of(terms, done * element_size(1), std::min(block, count - done),
             output + done * element_size(terms_));
  }
}

// NOLINTNEXTLINE(misc-no-recursion): as deep as the tree
PairwiseReduction::Partial PairwiseReduction::total_of(cpu::Sources terms, std::size_t offset,
                                                       std::size_t count, std::byte* output) const {
  if (terms.size() == 1) return {terms.front() + offset, 1};
  std::array<Block, 2> halves;
  const std::size_t middle = first_half_of(terms.size());
  combine(total_of(terms.first(middle), offset, count, halves[0].data()),
          total_of(terms.subspan(middle), offset, count, halves[1].data()), output, count);
  return {output, terms.size()};
}

// A single term has yet to be scaled and widened. It is never the first, since the first half of a
// node is the larger.
void PairwiseReduction::combine_with_one_term(Partial first, Partial second, std::byte* output,
                                              std::size_t count) const {
  Block widened;
  const std::size_t wide = size_of(first_.output);
  const Reduction stage = stage_for(first.terms + 1);
  for (std::size_t done = 0; done < count; done += widened.size() / wide) {
    const std::size_t some = std::min(widened.size() / wide, count - done);
    cpu::reduce(first_, std::array{second.data + done * size_of(first_.input)}, widened.data(), {},
                some);
    cpu::reduce(stage, std::array<const std::byte*, 2>{first.data + done * wide, widened.data()},
                output + done * size_of(stage.output), {}, some);
  }
}

}  // namespace roundel::net
