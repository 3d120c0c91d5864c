// A trial's sources are the scripts and configuration files that its command names. A sweep hashes
// them, so that it does not mix results from before and after an edit. docs/sweep.md says which
// files count.
#pragma once

#include <filesystem>
#include <map>

#include "launcher/input/words.hpp"

namespace roundel::launcher {

/// A digest for each file, by its path as the command gives it. A Python or shell script's digest
/// also covers the project's scripts that it may import or run.
using Sources = std::map<std::string, std::string>;

/// Finds the sources of commands. It remembers each digest, so make a new one to see later edits.
class SourceReader {
 public:
  /// Throws BadInput if a source cannot be read.
  Sources read(const Words& command);

 private:
  Sources known_;
};

/// Names the first of the `earlier` sources that has changed or gone, for a message. Empty if none
/// has. A file that has appeared since does not count, as a trial may have written it.
std::string changed_source(const Sources& earlier, const Sources& current);

}  // namespace roundel::launcher
