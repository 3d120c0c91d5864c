#include "runtime/base/log.hpp"

#include <fmt/chrono.h>
#include <fmt/format.h>

#include <cstdio>
#include <mutex>

namespace roundel {
namespace {

std::string time_of_day() {
  std::timespec now{};
  std::timespec_get(&now, TIME_UTC);
  std::tm local{};
  localtime_r(&now.tv_sec, &local);
  return fmt::format("[{:%T}.{:03}] ", local, now.tv_nsec / 1'000'000);
}

}  // namespace

/// The log's record of the warnings that it has given.
struct Log::Warnings {
  static constexpr std::size_t kMost = 32;

  std::mutex mutex;
  std::vector<std::string> messages;
};

Log::Log(const Settings& settings, int rank)
    : least_(static_cast<Level>(settings.log_level)),
      rank_(rank),
      shows_time_(settings.log_hide_time == 0),
      warnings_(std::make_shared<Warnings>()) {}

void Log::write(Level level, std::string_view message) const {
  if (shows(level)) {
    const std::string line =
        fmt::format("{}[roundel rank {}] {}: {}\n", shows_time_ ? time_of_day() : "", rank_,
                    kLogLevels[static_cast<std::size_t>(level)], message);
    std::fwrite(line.data(), 1, line.size(), stderr);
  }
  if (level != Level::kWarning) return;
  const std::lock_guard lock(warnings_->mutex);
  if (warnings_->messages.size() < Warnings::kMost) warnings_->messages.emplace_back(message);
}

std::vector<std::string> Log::warnings() const {
  const std::lock_guard lock(warnings_->mutex);
  return warnings_->messages;
}

}  // namespace roundel
