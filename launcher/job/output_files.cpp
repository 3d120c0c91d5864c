#include "launcher/job/output_files.hpp"

#include <fcntl.h>
#include <fmt/format.h>

#include "common/text.hpp"
#include "launcher/errors.hpp"

namespace roundel::launcher {

OutputFiles::OutputFiles(const Options& options, int ranks, std::size_t most_open)
    : folder_(options.output_folder), rank_width_(std::to_string(ranks - 1).size()) {
  const int mode = O_WRONLY | O_CREAT | O_CLOEXEC | (options.is_restart ? O_APPEND : O_TRUNC);
  for (int rank = 0; rank < ranks; ++rank) {
    std::error_code failure;
    create_directories(path_of(rank, STDOUT_FILENO).parent_path(), failure);
    for (const int stream : {STDOUT_FILENO, STDERR_FILENO}) {
      const std::filesystem::path path = path_of(rank, stream);
      Descriptor file(open(path.c_str(), mode, 0666));
      if (!file.is_open()) {
        throw BadInput(fmt::format("--output-filename: cannot write {}: {}", path.native(),
                                   failure ? failure.message() : error_text(errno)));
      }
      if (open_.size() < most_open) open_.push_back(std::move(file));
    }
  }
}

bool OutputFiles::with_file(int rank, int stream, const std::function<void(int)>& write) const {
  const std::size_t index = 2 * static_cast<std::size_t>(rank) + (stream == STDOUT_FILENO ? 0 : 1);
  if (index < open_.size()) {
    write(open_[index].get());
    return true;
  }
  const Descriptor file(open(path_of(rank, stream).c_str(), O_WRONLY | O_APPEND | O_CLOEXEC));
  if (file.is_open()) write(file.get());
  return file.is_open();
}

std::filesystem::path OutputFiles::path_of(int rank, int stream) const {
  return folder_ / fmt::format("rank.{:0{}}", rank, rank_width_) /
         (stream == STDOUT_FILENO ? "stdout" : "stderr");
}

}  // namespace roundel::launcher
