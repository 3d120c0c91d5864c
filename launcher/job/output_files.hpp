// The files of --output-filename: a stdout and a stderr for each rank.
#pragma once

#include <filesystem>

#include "launcher/input/options.hpp"
#include "launcher/system/descriptor.hpp"

namespace roundel::launcher {

/// Makes the files, and keeps as many of them open as it may. The others are opened for each write.
class OutputFiles {
 public:
  /// Throws BadInput if a file cannot be made.
  OutputFiles(const Options& options, int ranks, std::size_t most_open);

  /// Calls `write` with the file for a rank's STDOUT_FILENO or STDERR_FILENO. If the file cannot be
  /// opened it returns false, and errno says why.
  bool with_file(int rank, int stream, const std::function<void(int file)>& write) const;

 private:
  [[nodiscard]] std::filesystem::path path_of(int rank, int stream) const;

  std::filesystem::path folder_;
  std::size_t rank_width_;
  std::vector<Descriptor> open_;  // two for each rank, from rank 0 on
};

}  // namespace roundel::launcher
