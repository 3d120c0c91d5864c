// Which launcher started this process, and as which rank, read from the launcher's variables.
#pragma once

#include <cstdint>
#include <vector>

#include "common/environment.hpp"

namespace roundel {

/// A kind of launcher.
enum class LauncherKind : std::uint8_t {
  kNone,
  kTorchrun,
  kJsrun,
  kOpenMpi,
  kHydra,
  kPals,
  kFlux,
  kSrun,
  kOtherPmi,
  kManual,  // RANK and WORLD_SIZE are set, but by no launcher that we know
  kLocal,   // `roundel run`'s own, for one host
};

std::string_view name_of(LauncherKind launcher_kind);

/// The variable in which `roundel run` records, as a number, the LauncherKind that it really used.
/// The other variables cannot tell, since it gives every rank those of both Open MPI and torchrun.
inline constexpr const char* kLauncherKindVariable = "_ROUNDEL_STARTER";

/// The variable in which a supervisor gives its rank LaunchInfo::record(). A script may change or
/// remove the launcher's own variables, as some do to keep other libraries from going distributed.
inline constexpr const char* kLaunchRecordVariable = "_ROUNDEL_LAUNCH";

/// This process's launcher, and the rank and size that the launcher gave it. A size that the
/// launcher does not tell is 0. A plain value.
struct LaunchInfo {
  LauncherKind launcher_kind = LauncherKind::kNone;
  bool is_roundel_run = false;
  int rank = 0;
  int size = 1;
  int local_rank = 0;
  int local_size = 1;
  /// If the ranks are to meet through Unix sockets, a name that no other job on the host has.
  std::string rendezvous{};

  /// Launchers nest, so this finds the innermost, and takes all values from its variables.
  static LaunchInfo of(const Environment& environment);
  /// Text from which of() restores these values.
  [[nodiscard]] std::string record() const;

  /// Whether the launcher has set up an MPI world for MPI_Init to connect to.
  [[nodiscard]] bool offers_mpi() const;
  /// Whether a launcher has started the job, and says that all its ranks are on this host.
  [[nodiscard]] bool is_on_one_host() const {
    return launcher_kind != LauncherKind::kNone && size > 0 && local_size == size;
  }
};

/// Expands Slurm's counts by node: "4(x2),1" is 4, 4 and 1. Returns nothing for other text, or for
/// more than `most` nodes.
std::optional<std::vector<int>> parse_slurm_counts(std::string_view text, std::size_t most);

}  // namespace roundel
