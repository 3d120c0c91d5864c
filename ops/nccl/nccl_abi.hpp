// The part of NCCL's binary interface that we call. It is declared here so that building needs no
// nccl.h, which those who get NCCL with PyTorch do not have. A test compares it with the real
// header.
#pragma once

#include <array>
#include <climits>
#include <cstddef>

// NOLINTBEGIN(readability-identifier-naming): NVIDIA's names, so that the handles' types match
struct CUstream_st;
struct ncclComm;
// NOLINTEND(readability-identifier-naming)

namespace roundel::gpu {

using StreamHandle = CUstream_st*;

namespace nccl {

using Comm = ncclComm*;

/// ncclResult_t. Only the values that we or our tests act on are named.
enum class Result : int {
  kSuccess = 0,
  kInvalidUsage = 5,
  kRemoteError = 6,
  kInProgress = 7,
};

/// ncclDataType_t.
enum class Type : int {
  kInt8 = 0,
  kUInt8 = 1,
  kInt32 = 2,
  kUInt32 = 3,
  kInt64 = 4,
  kUInt64 = 5,
  kFloat16 = 6,
  kFloat32 = 7,
  kFloat64 = 8,
  kBFloat16 = 9,
};

/// ncclRedOp_t. ncclAvg is left out, because NCCL does not offload it to an NVSwitch.
enum class Op : int { kSum = 0, kProduct = 1, kMax = 2, kMin = 3 };

/// ncclUniqueId.
struct UniqueId {
  std::array<char, 128> bytes;
};

/// The first release with ncclCommInitRankConfig and ncclCommFinalize.
inline constexpr int kOldestVersion = 21400;

/// ncclConfig_t as NCCL_CONFIG_INITIALIZER made it in that release. Later releases use defaults for
/// the fields that it lacks.
struct Config {
  std::size_t size = sizeof(Config);
  unsigned magic = 0xcafebeef;
  unsigned version = kOldestVersion;
  int blocking = INT_MIN;
  int padding = INT_MIN;  // where later releases have a field, so it must read as "not set"
};

/// Pointers to the NCCL functions that we call.
struct Table {
  Result (*get_version)(int* version);
  const char* (*get_error_string)(Result);
  const char* (*get_last_error)(Comm);

  Result (*get_unique_id)(UniqueId*);
  Result (*comm_init_rank_config)(Comm*, int group_size, UniqueId, int group_rank, Config*);
  Result (*comm_get_async_error)(Comm, Result*);
  Result (*comm_finalize)(Comm);
  Result (*comm_destroy)(Comm);
  Result (*comm_abort)(Comm);

  // These four came with 2.19, and are null before.
  Result (*mem_alloc)(void**, std::size_t size);
  Result (*mem_free)(void*);
  Result (*comm_register)(Comm, void*, std::size_t size, void** registration);
  Result (*comm_deregister)(Comm, void* registration);

  Result (*group_start)();
  Result (*group_end)();
  Result (*all_reduce)(const void*, void*, std::size_t count, Type, Op, Comm, StreamHandle);
  Result (*reduce_scatter)(const void*, void*, std::size_t count, Type, Op, Comm, StreamHandle);
  Result (*broadcast)(const void*, void*, std::size_t count, Type, int root, Comm, StreamHandle);
  Result (*all_gather)(const void*, void*, std::size_t count, Type, Comm, StreamHandle);
  Result (*send)(const void*, std::size_t count, Type, int peer, Comm, StreamHandle);
  Result (*recv)(void*, std::size_t count, Type, int peer, Comm, StreamHandle);
};

}  // namespace nccl
}  // namespace roundel::gpu
