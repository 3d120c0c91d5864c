// Keeps the end of each rank's standard error, to repeat the last line of the rank that failed
// first. The other ranks' output soon buries that line.
#pragma once

#include "launcher/system/process.hpp"

namespace roundel::launcher {

/// The last bytes of each rank's standard error, and when they came. A plain value.
class StderrTail {
 public:
  explicit StderrTail(int ranks) : tails_(ranks) {}

  /// `text` is from the rank's standard error.
  void append(int rank, std::string_view text, Time time);
  void note_exit(int rank, Exit exit, Time time);
  /// A message that quotes the rank's last line. It is empty if the rank printed nothing shortly
  /// before it exited, or was ended by SIGKILL or SIGTERM.
  [[nodiscard]] std::string describe(int rank) const;
  /// Whether the rank's last output is about MPI_Init, in any library's spelling.
  [[nodiscard]] bool mentions_mpi_init(int rank) const;

 private:
  /// One rank's text, with the times of its last write and of its exit.
  struct Tail {
    std::string text;
    Time written_at{};
    Time ended_at = kNever;
  };

  std::vector<Tail> tails_;
};

}  // namespace roundel::launcher
