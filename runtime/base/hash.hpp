// A hash of 64-bit numbers that is the same on every rank. std::hash leaves integers as they are.
#pragma once

#include <cstdint>

namespace roundel {

/// SplitMix64's finaliser: a bijection in which each bit of the input changes half of the output.
constexpr std::uint64_t scrambled(std::uint64_t bits) {
  bits = (bits ^ (bits >> 30U)) * 0xbf58476d1ce4e5b9U;
  bits = (bits ^ (bits >> 27U)) * 0x94d049bb133111ebU;
  return bits ^ (bits >> 31U);
}

}  // namespace roundel
