// Checks the pack and unpack kernel's arithmetic against the oracle, on the host or on a GPU.
#pragma once

#include <doctest/doctest.h>

#include <functional>

#include "ops/nccl/packing.hpp"
#include "ops/nccl/wire.hpp"
#include "tests/support/oracle.hpp"
#include "tests/support/simulated_gpu/nccl_arithmetic.hpp"

namespace roundel::test {

/// Runs the kernel on `count` elements. Both arrays are in host memory.
using RunKernel = std::function<void(const gpu::Conversion& how, std::span<const std::byte> from,
                                     std::span<std::byte> to, std::size_t count)>;

/// Packs each term, adds them as NCCL would, and unpacks the total.
inline Bytes reduce_on_the_wire(const RunKernel& convert, const Reduction& reduction,
                                const std::vector<Bytes>& terms) {
  const gpu::Wire wire = gpu::Wire::of(reduction, terms.size(), false);
  const std::size_t count = terms[0].size() / size_of(reduction.input);
  std::vector<std::string> packed;
  for (const Bytes& term : terms) {
    const std::span on_wire(packed.emplace_back(wire.count_for(count) * size_of(wire.type), 0));
    convert(wire.pack, term, std::as_writable_bytes(on_wire), count);
  }
  const std::string total = reduce_like_nccl(wire.type, wire.op, packed);
  Bytes result(terms[0].size());
  convert(wire.unpack, std::as_bytes(std::span(total)), result, count);
  return result;
}

/// The same for a half type whose terms are exchanged, and added by our kernel.
inline Bytes reduce_by_exchange(const RunKernel& convert, const Reduction& reduction,
                                const std::vector<Bytes>& terms) {
  const gpu::Wire wire = gpu::Wire::of(reduction, terms.size(), false);
  REQUIRE(wire.widens_halves());
  const std::size_t count = terms[0].size() / 2;
  const std::size_t stride = gpu::padded(count);
  Bytes packed(2 * stride * terms.size());
  for (std::size_t term = 0; term < terms.size(); ++term) {
    convert(wire.pack_halves(), terms[term],
            std::span(packed).subspan(2 * stride * term, 2 * count), count);
  }
  Bytes result(2 * count);
  convert(wire.add_halves(terms.size(), stride), packed, result, count);
  return result;
}

/// The documented result of NCCL's average of two floats that travel in their own type: each term
/// is halved first, which rounds those that are tiny.
inline Bytes sum_of_halves(DType dtype, const Arithmetic& how, std::vector<Bytes> terms) {
  for (Bytes& term : terms)
    term = expected_reduction(dtype, {ReduceOp::kSum, how.prescale}, {term});
  return expected_reduction(dtype, {ReduceOp::kSum, 0.5, how.postscale}, terms);
}

/// Checks every dtype, op and kind of scaling, on arbitrary bit patterns.
inline void check_kernel_arithmetic(const RunKernel& convert) {
  constexpr std::size_t kCount = 3003;  // which no vector divides
  std::mt19937_64 random(3);
  for (std::size_t index = 0; index < kDTypes.size(); ++index) {
    const auto dtype = static_cast<DType>(index);
    for (const ReduceOp op :
         {ReduceOp::kAverage, ReduceOp::kSum, ReduceOp::kMin, ReduceOp::kMax, ReduceOp::kProduct}) {
      for (const Arithmetic& how : {Arithmetic{op}, {op, 1.7, 1}, {op, 1, -0.3}, {op, 3, 2}}) {
        const bool scales = op == ReduceOp::kAverage || how.prescale != 1 || how.postscale != 1;
        const bool is_complex = info(dtype).category == Category::kComplex;
        if ((dtype == DType::kBool && scales) || (is_complex && op > ReduceOp::kSum)) continue;
        INFO(info(dtype).name, " ", name_of(op), " ", how.prescale, " ", how.postscale);
        // Two terms give the same total in either order, and so do integers, Min and Max.
        const bool any_order = is_integer(dtype) || op == ReduceOp::kMin || op == ReduceOp::kMax;
        std::vector<Bytes> terms(any_order ? 3 : 2);
        for (Bytes& term : terms) term = arbitrary_elements(dtype, kCount, random);
        const Reduction reduction =
            Reduction::of(dtype, op, how.prescale, how.postscale, static_cast<int>(terms.size()));
        const bool is_widened =
            dtype == DType::kFloat16 || (dtype == DType::kBFloat16 && how.postscale != 1);
        const bool is_halved = op == ReduceOp::kAverage && !any_order && !is_widened;
        CHECK(same_elements(
            dtype, reduce_on_the_wire(convert, reduction, terms),
            is_halved ? sum_of_halves(dtype, how, terms) : expected_reduction(dtype, how, terms)));
        if (op > ReduceOp::kSum || is_integer(dtype) || size_of(dtype) != 2) continue;
        while (terms.size() < 5) terms.push_back(arbitrary_elements(dtype, kCount, random));
        const Reduction of_five = Reduction::of(dtype, op, how.prescale, how.postscale, 5);
        CHECK(same_elements(dtype, reduce_by_exchange(convert, of_five, terms),
                            expected_reduction(dtype, how, terms)));
      }
    }
  }
}

}  // namespace roundel::test
