#include "launcher/job/stderr_tail.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <csignal>

#include "common/text.hpp"

namespace roundel::launcher {
namespace {

constexpr std::size_t kLongestTail = 1000;
/// Python may take this long from printing an error to its exit.
constexpr std::chrono::seconds kLongestExit{3};

}  // namespace

void StderrTail::append(int rank, std::string_view text, Time time) {
  Tail& tail = tails_[rank];
  tail.text += text;
  if (tail.text.size() > kLongestTail) tail.text.erase(0, tail.text.size() - kLongestTail);
  if (!trimmed(text).empty()) tail.written_at = time;
}

void StderrTail::note_exit(int rank, Exit exit, Time time) {
  const bool was_killed = exit.signal == SIGKILL || exit.signal == SIGTERM;
  if (!was_killed) tails_[rank].ended_at = time;
}

bool StderrTail::mentions_mpi_init(int rank) const {
  return std::ranges::any_of(std::array{"MPI_Init", "MPI_INIT", "PMI_Init"}, [&](const char* name) {
    return tails_[rank].text.find(name) != std::string::npos;
  });
}

std::string StderrTail::describe(int rank) const {
  const Tail& tail = tails_[rank];
  const std::string_view text = trimmed(tail.text);
  if (text.empty() || tail.written_at + kLongestExit < tail.ended_at) return {};
  return fmt::format("the last line of rank {}'s standard error: {}", rank,
                     trimmed(text.substr(text.find_last_of("\r\n") + 1)));
}

}  // namespace roundel::launcher
