// Where a host's MPIs are, and in which order they are preferred. Nothing here loads one.
#pragma once

#include <array>
#include <cstdint>
#include <filesystem>

#include "common/launch_info.hpp"

namespace roundel {

/// The two binary interfaces of MPI. Neither's mpirun can start a program of the other's.
enum class MpiFamily : std::uint8_t { kOpenMpi, kMpich };

/// The file name of an MPI library. A plain value.
struct MpiSoname {
  std::string_view name;
  MpiFamily family;
};

inline constexpr std::array<MpiSoname, 5> kMpiSonames{{
    {"libmpi.so.40", MpiFamily::kOpenMpi},
    {"libmpi_ibm.so.3", MpiFamily::kOpenMpi},
    {"libmpi.so.12", MpiFamily::kMpich},
    {"libmpich.so.12", MpiFamily::kMpich},
    {"libmpi_cray.so.12", MpiFamily::kMpich},
}};

/// Advice for a job that needs MPI and has none.
inline constexpr std::string_view kHowToGetMpi =
    "Load your site's MPI module, or install one on each host: pip install 'roundel[mpi]'";

/// A library to try with dlopen(). A plain value.
struct MpiCandidate {
  std::string file;
  std::string reason;  // such as "it is on the library path"
};

/// The family whose library a launcher's ranks must load, if only one will do.
std::optional<MpiFamily> family_required_by(LauncherKind launcher_kind);

/// The variables that make MPI_Init fail in a job without MPI, where it would give each rank a
/// world of its own. There are none for other jobs.
Environment variables_against_mpi(const LaunchInfo& launch);

/// The mpiruns on the PATH and in the installation that holds `own_file`, best first: the one
/// beside ROUNDEL_MPI_LIBRARY, then the site's, which know its network and its scheduler, and last
/// those that pip has installed.
std::vector<std::filesystem::path> find_mpiruns(const Environment& environment,
                                                const std::filesystem::path& own_file);

/// The MPI libraries to try, best first. The launcher's family comes first, and within a family the
/// library of the mpirun that started us. If ROUNDEL_MPI_LIBRARY is set, it is the only candidate.
std::vector<MpiCandidate> list_mpi_candidates(const Environment& environment,
                                              const std::filesystem::path& own_file);

}  // namespace roundel
