// What the kernels share. They are C++17, so that nvcc may use an older host compiler.
#pragma once

#include <cstddef>
#include <cstdint>

#ifdef __CUDACC__
#define ROUNDEL_HOST_DEVICE __host__ __device__ __forceinline__
#else
#define ROUNDEL_HOST_DEVICE inline
#endif

#ifdef __CUDA_ARCH__
#define ROUNDEL_UNROLL _Pragma("unroll")
#define ROUNDEL_DO_NOT_UNROLL _Pragma("unroll 1")
#else
#define ROUNDEL_UNROLL
#define ROUNDEL_DO_NOT_UNROLL
#endif

namespace roundel::gpu {

inline constexpr std::uint32_t kBlockThreads = 256;

/// The limit on a kernel's parameters that holds for every GPU and toolkit.
inline constexpr std::size_t kMostParameterBytes = 4096;

/// The widest value that a thread loads or stores at once.
struct alignas(16) WidestWord {
  std::uint64_t low;
  std::uint64_t high;
};

/// Calls `visit` with a value of a type of `size` bytes, which is a power of two up to 16.
template <typename Visit>
ROUNDEL_HOST_DEVICE void with_word(std::uint32_t size, Visit visit) {
  switch (size) {
    case 1: return visit(std::uint8_t{});
    case 2: return visit(std::uint16_t{});
    case 4: return visit(std::uint32_t{});
    case 8: return visit(std::uint64_t{});
    default: return visit(WidestWord{});
  }
}

}  // namespace roundel::gpu
