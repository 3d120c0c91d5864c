#include "runtime/base/log.hpp"

// spdlog is used header-only, so that a wheel does not need its shared library.
#undef SPDLOG_COMPILED_LIB
#include <spdlog/logger.h>
#include <spdlog/sinks/stdout_sinks.h>

namespace roundel {

/// The log's record of the warnings that it has given.
struct Log::Warnings {
  static constexpr std::size_t kMost = 32;

  std::mutex mutex;
  std::vector<std::string> messages;
};

// The logger stays out of spdlog's registry, which belongs to the program.
Log::Log(const Settings& settings, int rank)
    : least_(static_cast<Level>(settings.log_level)),
      logger_(std::make_shared<spdlog::logger>("roundel rank " + std::to_string(rank),
                                               std::make_shared<spdlog::sinks::stderr_sink_mt>())),
      warnings_(std::make_shared<Warnings>()) {
  logger_->set_level(static_cast<spdlog::level::level_enum>(least_));
  logger_->set_pattern(settings.log_hide_time != 0 ? "[%n] %l: %v" : "[%T.%e] [%n] %l: %v");
}

void Log::write(Level level, std::string_view message) const {
  logger_->log(static_cast<spdlog::level::level_enum>(level), "{}", message);
  if (level != Level::kWarning) return;
  const std::lock_guard lock(warnings_->mutex);
  if (warnings_->messages.size() < Warnings::kMost) warnings_->messages.emplace_back(message);
}

std::vector<std::string> Log::warnings() const {
  const std::lock_guard lock(warnings_->mutex);
  return warnings_->messages;
}

}  // namespace roundel
