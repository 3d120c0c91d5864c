// The watchdog: finds out why this rank is stuck, by asking the ranks that it is waiting for.
//
// A round of negotiation needs every member, so the questions go as out-of-band messages, which
// need only the two ranks. The coordinator thread answers them whatever the program is doing. A
// rank that answers is late or part of a deadlock; one that does not is frozen or cut off.
//
// When a lower rank asks this one, this one stops asking: the lower rank goes on to ask every rank
// that this one waits for. So a stuck job sends a few messages for each rank in a second, and a job
// that is not stuck sends none.
#pragma once

#include <functional>

#include "ops/transport.hpp"
#include "runtime/base/log.hpp"
#include "runtime/watchdog/status.hpp"

namespace roundel::watchdog {

/// The watchdog's timeouts. Zero turns a timeout off. A plain value.
struct Timeouts {
  static Timeouts from(const Settings& settings);

  [[nodiscard]] bool are_all_off() const {
    return deadlock_grace + late_warning + late_limit + silence_limit == Time();
  }

  Time deadlock_grace{};  // a deadlock that has lasted this long ends the job
  Time late_warning{};    // a late rank or a stalled transfer is warned of this often
  Time late_limit{};      // and ends the job after this long
  Time silence_limit{};   // a rank that does not answer for this long ends the job
};

/// A hang for which the job must end. A plain value.
struct Hang {
  enum class Cause : std::uint8_t {
    kDeadlock,
    kLateness,
    kBreakdown,  // rounds no longer complete, so they cannot close the process sets
  };

  Cause cause;
  std::string text;
  RankSet culprits{};  // the ranks that are late or silent
};

/// One rank's watchdog, which asks and answers. Transport's threading rule applies.
class Watchdog {
 public:
  /// `own_status` returns this rank's status.
  Watchdog(Transport& transport, Timeouts timeouts, const Log& log,
           std::function<Status()> own_status);

  [[nodiscard]] bool is_on() const { return !timeouts_.are_all_off(); }
  /// Answers other ranks, and asks them if this rank is stuck. Call it on every tick. `stuck_for`
  /// is the age of the oldest thing that this rank waits for.
  std::optional<Hang> tick(Time now, Time stuck_for);
  /// Whether a breakdown is known, and is being held back until the other ranks have heard of it.
  [[nodiscard]] bool has_breakdown() const { return breakdown_.has_value(); }

 private:
  /// One request for the status of each rank that this one waits for, directly or through others.
  struct Inquiry {
    std::uint64_t number = 0;
    Time begun{};
    RankSet asked;
    Statuses answers;

    [[nodiscard]] bool is_complete() const { return answers.size() == asked.size(); }
  };

  void read(const OobMessage& message);
  void begin_inquiry();
  void take_answer(int rank, Status status);
  std::optional<Hang> end_inquiry();
  std::optional<Hang> judge_lateness(const Statuses& answers);
  void judge_silence();
  void announce(Hang hang);
  [[nodiscard]] RankSet silent_for(Time time) const;
  [[nodiscard]] bool is_asked_by_lower_rank() const { return now_ < asked_by_lower_until_; }

  Transport* transport_;
  Timeouts timeouts_;
  const Log* log_;
  std::function<Status()> own_status_;
  Time period_;               // between inquiries
  Time first_inquiry_after_;  // how long this rank is stuck before it asks
  Time now_{};

  Inquiry inquiry_;
  bool is_inquiring_ = false;
  Statuses last_answers_;
  std::map<int, Time> unanswered_;     // since when, by rank; those are not asked again
  bool is_stall_unexplained_ = false;  // every rank answers, yet a transfer does not move
  Time asked_by_lower_until_{};        // until then a lower rank reports late ranks
  Time no_inquiry_until_{};            // until then this rank starts no inquiry
  Time next_late_warning_{};
  RankSet warned_of_silence_;

  std::optional<Hang> breakdown_;
  Time breakdown_due_{};
};

}  // namespace roundel::watchdog
