#include "runtime/submission/overlap.hpp"

#include <fmt/format.h>

namespace roundel {
namespace {

/// The addresses of one operand's input or destination.
struct Extent {
  Extent(const TensorView& tensor, std::size_t operand)
      : begin(reinterpret_cast<std::uintptr_t>(tensor.data)),
        end(begin + (is_dense(tensor) ? bytes_of(tensor) : 0)),
        index(operand) {}

  [[nodiscard]] bool meets(const Extent& other) const {
    return std::max(begin, other.begin) < std::min(end, other.end);
  }

  std::uintptr_t begin;
  std::uintptr_t end;
  std::size_t index;
};

std::string pair_in(const Request& request, std::size_t one, std::size_t other) {
  const auto [first, second] = std::minmax(one, other);
  const std::vector<Operand>& operands = request.operands;
  if (operands[first].label.empty()) return fmt::format("tensors {} and {}", first + 1, second + 1);
  return fmt::format("'{}' and '{}'", operands[first].label, operands[second].label);
}

/// The destinations that a back end writes to directly, by address.
std::vector<Extent> written_by(const Request& request) {
  std::vector<Extent> written;
  for (std::size_t index = 0; index < request.operands.size(); ++index) {
    const Operand& operand = request.operands[index];
    if (request.has_outputs ? !operand.output : !travels_in_memory_order(operand)) continue;
    const Extent extent(operand.destination(), index);
    if (extent.begin != extent.end) written.push_back(extent);
  }
  std::ranges::sort(written, {}, &Extent::begin);
  return written;
}

}  // namespace

std::string overlap_in(const Request& request) {
  const std::vector<Operand>& operands = request.operands;
  for (const Operand& operand : operands) {
    if (!is_elementwise(request.kind) || operand.destination().data == operand.input.data) continue;
    if (!Extent(operand.input, 0).meets({operand.destination(), 0})) continue;
    return "the output overlaps the input; they must be exactly the same memory, or not overlap at "
           "all";
  }
  if (operands.size() < 2 || (request.kind != Kind::kAllreduce && !request.has_outputs)) return {};

  const std::vector<Extent> written = written_by(request);
  for (std::size_t next = 1; next < written.size(); ++next) {
    if (!written[next].meets(written[next - 1])) continue;
    const std::string pair = pair_in(request, written[next - 1].index, written[next].index);
    if (!request.has_outputs) {
      return pair +
             " of the grouped call share memory, so they cannot both be reduced in place; list "
             "each tensor once, or copy one of them";
    }
    return pair +
           " of the outputs share memory; allocate a separate tensor for each ([tensor] * n "
           "repeats the same one)";
  }
  // Blocks by peer move in one call, which copies such an input first.
  for (std::size_t index = 0; index < operands.size() && !has_peers(request); ++index) {
    if (!operands[index].output) continue;
    const Extent input(operands[index].input, index);
    auto next = std::ranges::upper_bound(written, input.begin, {}, &Extent::end);
    for (; next != written.end() && next->meets(input); ++next) {
      if (next->index == index) continue;
      return fmt::format(
          "the output of tensor {} overlaps the input of tensor {}; copy that input first",
          next->index + 1, index + 1);
    }
  }
  return {};
}

}  // namespace roundel
