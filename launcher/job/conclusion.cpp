#include "launcher/job/conclusion.hpp"

#include <fmt/format.h>
#include <sysexits.h>

#include <csignal>

namespace roundel::launcher {
namespace {

Conclusion conclude_after_signal(const Ending& ending) {
  const int status = 128 + ending.signal;
  if (ending.signal == SIGPIPE) return {status, {}};
  const std::string line = "the job was ended by " + signal_name(ending.signal);
  if (ending.was_killing_needed) return {status, {line + ", and ranks that went on got SIGKILL"}};
  if (!ending.has_started) return {status, {line}};
  // The ranks have had their say.
  return ending.failure ? Conclusion{ending.failure->status, {line}} : Conclusion();
}

Conclusion find_cause(const Ending& ending) {
  if (ending.signal != 0) return conclude_after_signal(ending);
  if (ending.is_restarting) return {EX_TEMPFAIL, {}};
  if (const std::optional<Failure>& failure = ending.failure) {
    // The driver knows the code of an MPI_Abort.
    const bool is_drivers = !failure->is_ranks_own && ending.driver_status != 0;
    // The message has only the first line, and the ranks' own copies are mixed with each other.
    const bool has_long_error = failure->error.find('\n') != std::string::npos;
    return {is_drivers ? ending.driver_status : failure->status,
            {has_long_error ? failure->error : "", failure->message}};
  }
  if (!ending.problem.empty()) return {1, {ending.problem}};
  if (ending.driver_status == 0) return {};
  return {ending.driver_status,
          {fmt::format("{} ended with status {}", ending.driver, ending.driver_status)}};
}

}  // namespace

Conclusion conclude(const Ending& ending) {
  Conclusion conclusion = find_cause(ending);
  if (conclusion.lines.empty()) return conclusion;
  conclusion.lines.insert(conclusion.lines.begin(), ending.clues.begin(), ending.clues.end());
  std::erase(conclusion.lines, "");
  return conclusion;
}

}  // namespace roundel::launcher
