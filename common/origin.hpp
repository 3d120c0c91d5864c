// What started this process, and as which task, by the variables that it left.
#pragma once

#include <cstdint>
#include <vector>

#include "common/environment.hpp"

namespace roundel {

enum class Starter : std::uint8_t {
  kNone,
  kTorchrun,
  kJsrun,
  kOpenMpi,
  kHydra,
  kPals,
  kFlux,
  kSrun,
  kOtherPmi,
  kByHand,  // RANK and WORLD_SIZE, from nothing that we know
};

std::string_view name_of(Starter starter);

/// `roundel run` gives every rank the variables of Open MPI and torchrun, so it says here, as a
/// number, which starter it really used.
inline constexpr const char* kStarterVariable = "_ROUNDEL_STARTER";

/// For a build that meets another MPI than its own. roundel/__init__.py has the same words.
inline constexpr std::string_view kHowToRebuild =
    "To build Roundel for another MPI, put that one's mpicxx first on the PATH, and in Roundel's "
    "source folder run: pip install --force-reinstall --no-deps --no-cache-dir .";

/// A plain value. A size that the starter does not tell is 0.
struct Origin {
  Starter starter = Starter::kNone;
  bool is_roundel_run = false;
  int rank = 0;
  int size = 1;
  int local_rank = 0;
  int local_size = 1;

  /// Starters nest, so this looks for the innermost, and takes all values from that one.
  static Origin of(const Environment& environment);

  /// Whether there is an MPI world to join.
  [[nodiscard]] bool offers_mpi() const;
};

/// Slurm's counts by node: "4(x2),1" is 4, 4 and 1. Nothing for other text, or for over `most`.
std::optional<std::vector<int>> parse_slurm_counts(std::string_view text, std::size_t most);

}  // namespace roundel
