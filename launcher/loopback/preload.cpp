#include "launcher/loopback/preload.hpp"

#include <fmt/format.h>
#include <sys/mman.h>

#include <filesystem>

// The build links the library's bytes in under these names.
extern "C" const char roundel_loopback_start;
extern "C" const char roundel_loopback_end;

namespace roundel::launcher {

LoopbackPreload::LoopbackPreload()
    : file_(checked(memfd_create("roundel-loopback", MFD_CLOEXEC), "memfd_create")) {
  const bool is_written = write_all(file_.get(), {&roundel_loopback_start, &roundel_loopback_end});
  checked(is_written ? 0 : -1, "write");
}

std::string LoopbackPreload::add_to(Environment& environment) const {
  // In a PID namespace, /proc may know this process by another number than getpid() gives.
  const std::filesystem::path self = std::filesystem::canonical("/proc/self");
  std::string& list = environment["LD_PRELOAD"];
  std::string entry =
      fmt::format("{}/fd/{}{}", self.native(), file_.get(), list.empty() ? "" : ":");
  list.insert(0, entry);
  return entry;
}

}  // namespace roundel::launcher
