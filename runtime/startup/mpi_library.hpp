// Chooses and loads the process's MPI library. No build of Roundel links one.
#pragma once

#include "common/mpi_search.hpp"
#include "ops/mpi/api.hpp"

namespace roundel {

/// An MPI library that has been loaded, and stays so. A plain value.
struct MpiLibrary {
  const mpi::Api* api = nullptr;
  MpiFamily family = MpiFamily::kOpenMpi;
  std::string file;
  std::string reason;  // why this one was taken

  /// The library's name and version, such as "Open MPI v4.1.4".
  [[nodiscard]] std::string name() const;
  /// The file and the reason, in words.
  [[nodiscard]] std::string origin() const;

  /// The library that the program has loaded by itself, if any. Throws CollectiveError if it is
  /// unusable.
  static std::optional<MpiLibrary> already_loaded();
  /// Returns already_loaded(), or else the first of list_mpi_candidates() that loads. Throws a
  /// CollectiveError that says why, if none does.
  static MpiLibrary load(const Environment& environment);
};

}  // namespace roundel
