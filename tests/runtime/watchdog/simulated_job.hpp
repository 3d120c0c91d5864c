// The watchdogs of a whole job on one thread, and made-up statuses for them.
#pragma once

#include <algorithm>
#include <deque>
#include <numeric>
#include <utility>

#include "runtime/base/backoff.hpp"
#include "runtime/watchdog/watchdog.hpp"
#include "tests/support/oob_only_transport.hpp"

namespace roundel::watchdog {

inline SharedRanks shared(const std::vector<int>& ranks) { return SharedRanks(RankSet::of(ranks)); }

inline Status waiting_for(Status::PendingOperation operation, const SharedRanks& members) {
  Status status;
  operation.is_awaited = true;
  status.members[operation.set] = members;
  status.pending.push_back(std::move(operation));
  status.is_blocked = true;
  status.quiet_for = std::chrono::seconds(10);
  return status;
}

inline Status receiving_from(const SharedRanks& partners, const std::string& title) {
  Status status = waiting_for({.title = title, .kind = Kind::kReceive, .partners = partners}, {});
  status.members.clear();
  status.partners = {partners};
  return status;
}

inline Status::PendingOperation named(const std::string& name, CallSite call_site = {},
                                      bool is_repeat = false) {
  return {0,    "allreduce '" + name + "'", Kind::kAllreduce,    true, is_repeat,
          true, std::chrono::seconds(10),   std::move(call_site)};
}

/// The watchdogs of a whole job, on one thread and a simulated clock. A message arrives a tick
/// after it is sent, and a rank reads those of one tick in a scattered order.
class SimulatedJob {
 public:
  explicit SimulatedJob(int size, Environment environment = {})
      : statuses(size), hangs(size), settings_(quiet(std::move(environment))), inboxes_(size) {
    for (int rank = 0; rank < size; ++rank) {
      watchdogs_.emplace_back(transports_.emplace_back(*this, rank), Timeouts::from(settings_),
                              log_, [this, rank] { return status_of(rank); });
    }
  }

  void make_all_wait_but(int exception) {
    std::vector<int> all(statuses.size());
    std::iota(all.begin(), all.end(), 0);
    std::ranges::fill(statuses, waiting_for(named("loss"), shared(all)));
    if (exception >= 0) statuses[exception] = {};
  }

  void run_for(Time time) {
    for (const Time end = now_ + time; now_ < end; now_ += kTick) {
      for (auto& [to, message] : std::exchange(in_transit_, {})) {
        inboxes_[to].push_back(std::move(message));
      }
      for (int rank = 0; rank < std::ssize(statuses); ++rank) {
        if (frozen.contains(rank) || hangs[rank]) continue;
        hangs[rank] = watchdogs_[rank].tick(now_, statuses[rank].pending.empty() ? Time() : now_);
      }
    }
  }

  [[nodiscard]] std::vector<std::string> warnings() const { return log_.warnings(); }
  [[nodiscard]] std::ptrdiff_t count_hangs() const {
    return std::ranges::count_if(hangs, [](const auto& one) { return one.has_value(); });
  }

  std::vector<Status> statuses;
  std::vector<std::optional<Hang>> hangs;
  RankSet frozen;
  std::pair<int, int> cut_link{-1, -1};  // the lower rank first
  bool is_transfer_stalled = false;
  std::size_t messages = 0;
  std::size_t bytes = 0;

 private:
  /// One rank's end of the job's queues.
  class OobTransport final : public test::OobOnlyTransport {
   public:
    OobTransport(SimulatedJob& world, int rank) : OobOnlyTransport(rank), world_(&world) {}

    void send_oob(OobQueue /*inbox*/, int to, std::string text) override {
      ++world_->messages;
      world_->bytes += text.size();
      if (world_->cut_link == std::pair(std::min(rank(), to), std::max(rank(), to))) return;
      world_->in_transit_.emplace_back(to, OobMessage{rank(), std::move(text)});
    }
    std::optional<OobMessage> receive_oob(OobQueue /*inbox*/) override {
      std::vector<OobMessage>& inbox = world_->inboxes_[rank()];
      if (inbox.empty()) return std::nullopt;
      std::swap(inbox[1'000'003 % inbox.size()], inbox.back());
      OobMessage message = std::move(inbox.back());
      inbox.pop_back();
      return message;
    }

   private:
    SimulatedJob* world_;
  };

  static Settings quiet(Environment environment) {
    environment["ROUNDEL_LOG_LEVEL"] = "fatal";
    return Settings::read(environment);
  }

  /// All that is pending has been so since the start.
  [[nodiscard]] Status status_of(int rank) const {
    Status status = statuses[rank];
    for (Status::PendingOperation& one : status.pending) one.age = now_;
    status.quiet_for = now_;
    if (is_transfer_stalled) status.stalled_for = now_;
    return status;
  }

  Settings settings_;
  Log log_{settings_, 0};
  Time now_{};
  std::vector<std::vector<OobMessage>> inboxes_;
  std::vector<std::pair<int, OobMessage>> in_transit_;
  std::deque<OobTransport> transports_;
  std::vector<Watchdog> watchdogs_;
};

}  // namespace roundel::watchdog
