// A temporary file, such as the host list that an MPI launcher reads.
#pragma once

#include <fcntl.h>

#include <filesystem>

#include "common/text.hpp"
#include "launcher/errors.hpp"
#include "launcher/system/descriptor.hpp"

namespace roundel::launcher {

/// A new file that only this user can read. The destructor deletes it.
class ScratchFile {
 public:
  /// Throws LaunchError.
  ScratchFile(std::string path, std::string_view text) : path_(std::move(path)) {
    const Descriptor file(open(path_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600));
    if (file.is_open() && write_all(file.get(), text)) return;
    const std::string reason = error_text(errno);
    if (file.is_open()) unlink(path_.c_str());
    throw LaunchError("cannot write " + path_ + ": " + reason + "; set TMPDIR to another folder");
  }
  ScratchFile(const ScratchFile&) = delete;
  ScratchFile& operator=(const ScratchFile&) = delete;
  ~ScratchFile() { unlink(path_.c_str()); }

 private:
  std::string path_;
};

}  // namespace roundel::launcher
