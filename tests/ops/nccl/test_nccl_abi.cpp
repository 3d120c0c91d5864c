// Compares our declarations of NCCL with the real nccl.h and libnccl.so.2. It needs no GPU.
#include <dlfcn.h>
#include <doctest/doctest.h>
#include <nccl.h>

#include "ops/nccl/api.hpp"
#include "ops/nccl/device.hpp"

namespace roundel::test {
namespace {

namespace ours = gpu::nccl;

/// NCCL's type for each of ours.
template <typename T>
struct Theirs : std::type_identity<T> {};
template <>
struct Theirs<ours::Result> : std::type_identity<ncclResult_t> {};
template <>
struct Theirs<ours::Type> : std::type_identity<ncclDataType_t> {};
template <>
struct Theirs<ours::Op> : std::type_identity<ncclRedOp_t> {};
template <>
struct Theirs<ours::UniqueId> : std::type_identity<ncclUniqueId> {};
template <>
struct Theirs<ours::Config> : std::type_identity<ncclConfig_t> {};
template <typename T>
struct Theirs<T*> : std::type_identity<typename Theirs<T>::type*> {};
template <typename Result, typename... Parameters>
struct Theirs<Result(Parameters...)>
    : std::type_identity<typename Theirs<Result>::type(typename Theirs<Parameters>::type...)> {};

template <typename Ours>
constexpr bool is(Ours our_value, typename Theirs<Ours>::type their_value) {
  return sizeof our_value == sizeof their_value &&
         static_cast<int>(our_value) == static_cast<int>(their_value);
}

static_assert(is(ours::Result::kSuccess, ncclSuccess) &&
              is(ours::Result::kInvalidUsage, ncclInvalidUsage) &&
              is(ours::Result::kRemoteError, ncclRemoteError) &&
              is(ours::Result::kInProgress, ncclInProgress));
static_assert(is(ours::Type::kInt8, ncclInt8) && is(ours::Type::kUInt8, ncclUint8) &&
              is(ours::Type::kInt32, ncclInt32) && is(ours::Type::kUInt32, ncclUint32) &&
              is(ours::Type::kInt64, ncclInt64) && is(ours::Type::kUInt64, ncclUint64) &&
              is(ours::Type::kFloat16, ncclFloat16) && is(ours::Type::kBFloat16, ncclBfloat16) &&
              is(ours::Type::kFloat32, ncclFloat32) && is(ours::Type::kFloat64, ncclFloat64));
static_assert(is(ours::Op::kSum, ncclSum) && is(ours::Op::kProduct, ncclProd) &&
              is(ours::Op::kMax, ncclMax) && is(ours::Op::kMin, ncclMin));
static_assert(sizeof(ours::UniqueId) == sizeof(ncclUniqueId));
static_assert(ours::kOldestVersion == NCCL_VERSION(2, 14, 0));

}  // namespace

TEST_CASE("every entry of the table is the header's function, from the copy that was loaded") {
  void* const loaded = dlopen(NCCL_LIBRARY, RTLD_NOW | RTLD_LOCAL);
  REQUIRE(loaded != nullptr);
  const ours::Library library = ours::load_library();
  REQUIRE(library.problem == "");
  CHECK(library.version == NCCL_VERSION_CODE);

  std::size_t entries = 0;
#define CHECK_ENTRY(entry, symbol)                                                                \
  static_assert(std::is_same_v<Theirs<decltype(ours::Table::entry)>::type, decltype(&(symbol))>); \
  CHECK(reinterpret_cast<void*>(library.table.entry) == dlsym(loaded, #symbol));                  \
  ++entries
  CHECK_ENTRY(get_version, ncclGetVersion);
  CHECK_ENTRY(get_error_string, ncclGetErrorString);
  CHECK_ENTRY(get_last_error, ncclGetLastError);
  CHECK_ENTRY(get_unique_id, ncclGetUniqueId);
  CHECK_ENTRY(comm_init_rank_config, ncclCommInitRankConfig);
  CHECK_ENTRY(comm_get_async_error, ncclCommGetAsyncError);
  CHECK_ENTRY(comm_finalize, ncclCommFinalize);
  CHECK_ENTRY(comm_destroy, ncclCommDestroy);
  CHECK_ENTRY(comm_abort, ncclCommAbort);
  CHECK_ENTRY(mem_alloc, ncclMemAlloc);
  CHECK_ENTRY(mem_free, ncclMemFree);
  CHECK_ENTRY(comm_register, ncclCommRegister);
  CHECK_ENTRY(comm_deregister, ncclCommDeregister);
  CHECK_ENTRY(group_start, ncclGroupStart);
  CHECK_ENTRY(group_end, ncclGroupEnd);
  CHECK_ENTRY(all_reduce, ncclAllReduce);
  CHECK_ENTRY(reduce_scatter, ncclReduceScatter);
  CHECK_ENTRY(broadcast, ncclBroadcast);
  CHECK_ENTRY(all_gather, ncclAllGather);
  CHECK_ENTRY(send, ncclSend);
  CHECK_ENTRY(recv, ncclRecv);
#undef CHECK_ENTRY
  CHECK(entries * sizeof(void*) == sizeof(ours::Table));
  CHECK(library.table.get_error_string(ours::Result::kInvalidUsage) ==
        doctest::Contains("invalid usage"));
}

TEST_CASE("our configuration is the start of the header's") {
  ncclConfig_t theirs = NCCL_CONFIG_INITIALIZER;
  theirs.size = sizeof(ours::Config);
  theirs.version = ours::kOldestVersion;
  ours::Config config;
  theirs.blocking = config.blocking = 0;
  CHECK(std::memcmp(&config, &theirs, sizeof config) == 0);
}

TEST_CASE("a library that is missing or too old is a reason, not a crash") {
  CHECK(ours::load_library("libnccl.so.0").problem.starts_with("no NCCL (libnccl.so.0: cannot"));
  CHECK(ours::load_library("libm.so.6").problem ==
        "an NCCL older than 2.14.0 (libm.so.6 lacks ncclGetVersion)");
}

TEST_CASE("the real runtime counts the GPUs, or says that there is no driver") {
  gpu::Api& api = gpu::load_api();
  CHECK(api.versions().toolkit == CUDART_VERSION);
  CHECK_FALSE(api.current_device());
  if (api.versions().driver == 0) {
    CHECK_THROWS_WITH_AS(gpu::count_devices(api), doctest::Contains("no NVIDIA driver is loaded"),
                         CollectiveError);
  }
}

}  // namespace roundel::test
