#include "launcher/rank/file_watch.hpp"

#include <fcntl.h>
#include <fmt/format.h>

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <fstream>

#include "launcher/system/process_tree.hpp"

namespace roundel::launcher {
namespace {

/// Writes of up to this size between two samples are taken to be logging. The kernel counts whole
/// pages, so even one line adds 4 KiB.
constexpr long long kMostLogBytes = 8192;

/// The word that follows `key` in a file of /proc, or nothing.
std::string field_of(const std::string& path, std::string_view key) {
  std::ifstream file(path);
  std::string word;
  while (file >> word && word != key) {
  }
  return file >> word ? word : "";
}

/// Whether a descriptor's target is a file that will outlast the job, and no pipe or device.
bool is_lasting_file(std::string_view path) {
  const bool is_special = path.starts_with("/proc/") || path.starts_with("/sys/") ||
                          (path.starts_with("/dev/") && !path.starts_with("/dev/shm/"));
  return path.starts_with('/') && !is_special && !path.ends_with(" (deleted)");
}

/// Whether a thread is waiting for storage, as in the fsync() that ends a checkpoint.
bool waits_for_storage(const std::string& process) {
  return std::ranges::any_of(numbers_in(process + "/task"), [](pid_t thread) {
    return ProcessInfo::read(thread).value_or(ProcessInfo()).state == 'D';
  });
}

}  // namespace

std::string FileWatch::look(Access access) {
  std::map<std::string, std::string> progress;
  for (const ProcessInfo& process : list_descendants()) {
    const std::string folder = fmt::format("/proc/{}", process.id);
    // This grows with pwrite() and with mapped files too, which leave the position alone.
    const std::string written = field_of(folder + "/io", "write_bytes:");
    const bool is_waiting = waits_for_storage(folder);
    // Small files are closed again too soon to be seen open.
    const long long bytes = std::strtoll(written.c_str(), nullptr, 10);
    const auto before = progress_.find(folder);
    progress[folder] = written;
    if (before != progress_.end() &&
        bytes - std::strtoll(before->second.c_str(), nullptr, 10) > kMostLogBytes) {
      changed_at_ = now();
      work_ = "the writing of files by " + process.describe();
    }
    for (const int descriptor : numbers_in(folder + "/fd")) {
      std::error_code closed;
      const std::string path =
          std::filesystem::read_symlink(fmt::format("{}/fd/{}", folder, descriptor), closed);
      if (!is_lasting_file(path)) continue;
      const std::string info = fmt::format("{}/fdinfo/{}", folder, descriptor);
      const long flags = std::strtol(field_of(info, "flags:").c_str(), nullptr, 8);
      const bool is_written = (flags & O_ACCMODE) != O_RDONLY;
      // A file in append mode is taken to be a log, which is safe to interrupt. Large appends have
      // been caught by the byte count above.
      if (access == Access::kWriting && (!is_written || (flags & O_APPEND) != 0)) continue;
      const std::string key = fmt::format("{} {}", info, path);
      progress[key] = fmt::format("{} {}", field_of(info, "pos:"), written);
      if (progress[key] == progress_[key] && !is_waiting) continue;
      changed_at_ = now();
      work_ = fmt::format("the {} of {} by {}", is_written ? "writing" : "reading", path,
                          process.describe());
    }
  }
  progress_ = std::move(progress);
  return now() < changed_at_ + kQuietTime ? work_ : "";
}

}  // namespace roundel::launcher
