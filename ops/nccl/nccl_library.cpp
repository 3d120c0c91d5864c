#include "ops/nccl/nccl_library.hpp"

#include <dlfcn.h>
#include <fmt/format.h>

namespace roundel::gpu::nccl {

Library load_library(const char* name) {
  Library library;
  void* handle = dlopen(name, RTLD_NOW | RTLD_NOLOAD);
  if (handle == nullptr) handle = dlopen(name, RTLD_NOW | RTLD_LOCAL);
  if (handle == nullptr) {
    // NOLINTNEXTLINE(concurrency-mt-unsafe): glibc keeps the text for each thread
    library.problem = fmt::format("no NCCL ({})", dlerror());
    return library;
  }
  const auto look_up = [&]<typename Function>(Function& entry, const char* symbol) {
    entry = reinterpret_cast<Function>(dlsym(handle, symbol));
  };
  const auto resolve = [&](auto& entry, const char* symbol) {
    look_up(entry, symbol);
    if (entry != nullptr || !library.problem.empty()) return;
    library.problem = fmt::format("an NCCL older than {} ({} lacks {})",
                                  version_text(kOldestVersion), name, symbol);
  };
  Table& table = library.table;
  resolve(table.get_version, "ncclGetVersion");
  resolve(table.get_error_string, "ncclGetErrorString");
  resolve(table.get_last_error, "ncclGetLastError");
  resolve(table.get_unique_id, "ncclGetUniqueId");
  resolve(table.comm_init_rank_config, "ncclCommInitRankConfig");
  resolve(table.comm_get_async_error, "ncclCommGetAsyncError");
  resolve(table.comm_finalize, "ncclCommFinalize");
  resolve(table.comm_destroy, "ncclCommDestroy");
  resolve(table.comm_abort, "ncclCommAbort");
  look_up(table.mem_alloc, "ncclMemAlloc");
  look_up(table.mem_free, "ncclMemFree");
  look_up(table.comm_register, "ncclCommRegister");
  look_up(table.comm_deregister, "ncclCommDeregister");
  resolve(table.group_start, "ncclGroupStart");
  resolve(table.group_end, "ncclGroupEnd");
  resolve(table.all_reduce, "ncclAllReduce");
  resolve(table.reduce_scatter, "ncclReduceScatter");
  resolve(table.broadcast, "ncclBroadcast");
  resolve(table.all_gather, "ncclAllGather");
  resolve(table.send, "ncclSend");
  resolve(table.recv, "ncclRecv");
  if (library.problem.empty()) table.get_version(&library.version);
  return library;
}

std::string version_text(int version) {
  return fmt::format("{}.{}.{}", version / 10000, version / 100 % 100, version % 100);
}

}  // namespace roundel::gpu::nccl
