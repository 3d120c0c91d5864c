// The runtime's logger.
#pragma once

#include <memory>
#include <string_view>

#include "common/settings.hpp"

namespace roundel {

/// Writes lines to standard error, tagged with the rank. Any thread may call anything.
class Log {
 public:
  /// In the order of kLogLevels.
  enum class Level : std::uint8_t { kTrace, kDebug, kInfo, kWarning, kError, kFatal };

  Log(const Settings& settings, int rank);

  /// Whether messages of this level are printed. Ask before building a message on a hot path.
  [[nodiscard]] bool shows(Level level) const { return level >= least_; }
  void write(Level level, std::string_view message) const;
  /// The first few warnings that were written, even if the log level hid them.
  [[nodiscard]] std::vector<std::string> warnings() const;

 private:
  struct Warnings;

  Level least_;
  int rank_;
  bool shows_time_;
  std::shared_ptr<Warnings> warnings_;
};

}  // namespace roundel
