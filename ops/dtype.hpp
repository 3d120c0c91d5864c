// Facts about element types.
#pragma once

#include <array>
#include <cstddef>
#include <string_view>

#include "roundel/types.hpp"

namespace roundel {

/// The kind of number that a dtype holds.
enum class Category : std::uint8_t { kBool, kSigned, kUnsigned, kFloat, kComplex };

/// The name, size in bytes and category of a dtype.
struct DTypeInfo {
  std::string_view name;
  std::size_t size;
  Category category;
};

/// Indexed by DType.
inline constexpr std::array<DTypeInfo, 15> kDTypes{{
    {"bool", 1, Category::kBool},
    {"int8", 1, Category::kSigned},
    {"uint8", 1, Category::kUnsigned},
    {"int16", 2, Category::kSigned},
    {"uint16", 2, Category::kUnsigned},
    {"int32", 4, Category::kSigned},
    {"uint32", 4, Category::kUnsigned},
    {"int64", 8, Category::kSigned},
    {"uint64", 8, Category::kUnsigned},
    {"float16", 2, Category::kFloat},
    {"bfloat16", 2, Category::kFloat},
    {"float32", 4, Category::kFloat},
    {"float64", 8, Category::kFloat},
    {"complex64", 8, Category::kComplex},
    {"complex128", 16, Category::kComplex},
}};

/// The type in which 64-bit integers are summed for an average. No tensor has it.
inline constexpr DType kInt128{kDTypes.size()};
inline constexpr DTypeInfo kInt128Info{"int128", 16, Category::kSigned};

constexpr const DTypeInfo& info(DType dtype) {
  return dtype == kInt128 ? kInt128Info : kDTypes[static_cast<std::size_t>(dtype)];
}
constexpr std::size_t size_of(DType dtype) { return info(dtype).size; }
constexpr bool is_integer(DType dtype) {
  return info(dtype).category == Category::kSigned || info(dtype).category == Category::kUnsigned;
}

}  // namespace roundel
