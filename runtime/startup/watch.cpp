#include "runtime/startup/watch.hpp"

#include <fmt/format.h>

#include "runtime/base/threads.hpp"

namespace roundel {
namespace {

std::string explain(StartupWatch::Stage stage) {
  const std::string late =
      "Look for a rank that does not print this warning: it has not reached init()";
  const std::string network =
      "The hosts probably cannot reach each other on the network that MPI chose; name one with "
      "`roundel run --network-interfaces`, and look for a firewall";
  switch (stage) {
    case StartupWatch::Stage::kMpiInit:
      return "in MPI_Init, which needs every rank to call it. " + late;
    case StartupWatch::Stage::kOtherRanks: return "for the other ranks to call init(). " + late;
    case StartupWatch::Stage::kFirstMessages: return "for its first MPI messages. " + network;
    default: return "to compare settings and set up shared memory. " + network;
  }
}

}  // namespace

StartupWatch::StartupWatch(Seconds first_warning, Seconds limit, Reporter report)
    : thread_(start_thread("roundel start", [=, this, report = std::move(report)] {
        watch(first_warning, limit, report);
      })) {}

StartupWatch::~StartupWatch() {
  {
    const std::lock_guard lock(mutex_);
    has_ended_ = true;
  }
  ended_.notify_one();
  thread_.join();
}

void StartupWatch::enter(Stage stage) {
  const std::lock_guard lock(mutex_);
  stage_ = stage;
}

void StartupWatch::watch(Seconds first_warning, Seconds limit, const Reporter& report) {
  const auto start = std::chrono::steady_clock::now();
  std::unique_lock lock(mutex_);
  for (Seconds next = first_warning;; next *= 2) {
    const bool is_last = limit.count() > 0 && next >= limit;
    if (is_last) next = limit;
    if (ended_.wait_until(lock, start + next, [this] { return has_ended_; })) return;
    report(
        fmt::format("init() has run for {:g} s, and is waiting {}", next.count(), explain(stage_)),
        is_last);
    if (is_last) return;
  }
}

}  // namespace roundel
