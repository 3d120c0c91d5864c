// Finds out from /proc whether a rank is still writing or reading a file, so that it is not killed
// in the middle of a checkpoint. This works for a program in any language.
#pragma once

#include <map>
#include <string>

#include "launcher/system/descriptor.hpp"

namespace roundel::launcher {

/// Follows the files that the descendants of this process have open. It never touches the files
/// themselves, so a file system that hangs cannot hold it up.
class FileWatch {
 public:
  /// Which open files count.
  enum class Access : bool { kWriting, kAny };

  /// A file that has stood still for this long, as an open log does, is not being worked on.
  static constexpr std::chrono::milliseconds kQuietTime{1500};

  /// Samples the open files. Returns a description of the work on them, such as "the writing of
  /// a.pt by python (pid 7)", or empty text if none has changed for kQuietTime. A file counts as
  /// changed when it is first seen.
  std::string look(Access access);

 private:
  /// How far the work on each open file has got, by its process, descriptor and path, and how much
  /// each process has written.
  std::map<std::string, std::string> progress_;
  std::string work_;
  Time changed_at_{};
};

}  // namespace roundel::launcher
