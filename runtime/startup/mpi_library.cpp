#include "runtime/startup/mpi_library.hpp"

#include <dlfcn.h>
#include <fmt/format.h>

#include "common/settings.hpp"
#include "ops/mpi/mpi_transport.hpp"

namespace roundel {
namespace {

/// The file of the library or program that has `address`.
std::filesystem::path file_of(const void* address) {
  Dl_info found{};
  return dladdr(address, &found) == 0 ? "" : found.dli_fname;
}

// Open MPI 4's plugins need its symbols to be global, and so does mpi::Api.
constexpr int kLoadMode = RTLD_NOW | RTLD_GLOBAL;

MpiLibrary bind_library(void* handle, const MpiCandidate& candidate) {
  // A profiler may define MPI_Init, but only the library itself has this name.
  const void* const function = dlsym(handle, "PMPI_Init");
  if (function == nullptr) {
    throw CollectiveError(
        fmt::format("{} is not an MPI library. It was tried because {}. Set ROUNDEL_MPI_LIBRARY to "
                    "your MPI's libmpi.so",
                    candidate.file, candidate.reason));
  }
  if (dlsym(handle, "MPI_Abi_get_version") != nullptr &&
      file_of(function).filename().native().starts_with("libmpi_abi")) {
    throw CollectiveError(candidate.file +
                          " has the ABI of MPI 5, which Roundel does not support; set "
                          "ROUNDEL_MPI_LIBRARY to the libmpi.so in the same folder");
  }
  const bool is_open_mpi = dlsym(handle, "ompi_mpi_comm_world") != nullptr;
  return {is_open_mpi ? &mpi::bind_open_mpi() : &mpi::bind_mpich(),
          is_open_mpi ? MpiFamily::kOpenMpi : MpiFamily::kMpich, file_of(function),
          candidate.reason};
}

}  // namespace

std::string MpiLibrary::name() const { return mpi::library_name(*api); }

std::string MpiLibrary::origin() const { return fmt::format("{}, since {}", file, reason); }

std::optional<MpiLibrary> MpiLibrary::already_loaded() {
  const MpiCandidate own{"the program's MPI", "the program had loaded it"};
  for (const MpiSoname& soname : kMpiSonames) {
    if (void* const handle = dlopen(std::string(soname.name).c_str(), kLoadMode | RTLD_NOLOAD))
      return bind_library(handle, own);
  }
  // A program may link one under a name that we do not know.
  if (dlsym(RTLD_DEFAULT, "PMPI_Init") != nullptr) return bind_library(RTLD_DEFAULT, own);
  return std::nullopt;
}

MpiLibrary MpiLibrary::load(const Environment& environment) {
  if (std::optional<MpiLibrary> loaded = already_loaded()) return std::move(*loaded);
  const bool is_named = !Settings::read(environment).mpi_library.empty();
  std::string failures;
  for (const MpiCandidate& candidate : list_mpi_candidates(environment, file_of(&kMpiSonames))) {
    if (void* const handle = dlopen(candidate.file.c_str(), kLoadMode))
      return bind_library(handle, {candidate.file, candidate.reason + failures});
    const std::string_view error = dlerror();  // NOLINT(concurrency-mt-unsafe): it is per thread
    // Most of the usual names are absent on any one system, so those failures are not reported.
    const bool is_usual = std::ranges::count(kMpiSonames, candidate.file, &MpiSoname::name) > 0;
    if (is_usual && !is_named && error.starts_with(candidate.file + ": cannot open")) continue;
    failures +=
        fmt::format("; {} does not load ({}), though {}", candidate.file, error, candidate.reason);
  }
  throw CollectiveError(
      fmt::format("there is no MPI library{}. {}", failures,
                  is_named ? "Correct ROUNDEL_MPI_LIBRARY, or unset it" : kHowToGetMpi));
}

}  // namespace roundel
