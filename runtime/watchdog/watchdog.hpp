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
struct Limits {
  static Limits from(const Settings& settings);

  [[nodiscard]] bool are_all_off() const {
    return deadlock_grace + late_warning + late_limit + silence_limit == Time();
  }

  Time deadlock_grace{};  // a deadlock that has lasted this long ends the job
  Time late_warning{};  // a late rank or a stalled transfer is warned of this often
  Time late_limit{};  // and ends the job after this long
  Time silence_limit{};  // a rank that does not answer for this long ends the job
};

/// A hang for which the job must end. A plain value.
struct Finding {
  enum class Cause : std::uint8_t {
    kDeadlock,
    kLateness,
    kBreakdown,  // rounds no longer complete, so they cannot close the process sets
  };

  Cause cause;
  std::string text;
  RankSet accused{};  // the ranks that are late or silent
};

/// One rank's watchdog, which asks and answers. Transport's threading rule applies.
class Watchdog {
 public:
  /// `own_status` returns this rank's status.
  Watchdog(Transport& transport, Limits limits, const Log& log, std::function<Status()> look);

  [[nodiscard]] bool is_on() const { return !limits_.are_all_off(); }
  /// Answers other ranks, and asks them if this rank is stuck. Call it on every tick. `stuck_for`
  /// is the age of the oldest thing that this rank waits for.
  std::optional<Finding> tick(Time now, Time stuck_for);
  /// Whether a breakdown is known, and is being held back until the other ranks have heard of it.
  [[nodiscard]] bool has_finding() const { return breakdown_.has_value(); }

 private:
  /// One request for the status of each rank that this one waits for, directly or through others.
  struct Wave {
    std::uint64_t number = 0;
    Time begun{};
    RankSet asked;
    Statuses answers;

    [[nodiscard]] bool is_complete() const { return answers.size() == asked.size(); }
  };

  void read(const OobMessage& message);
  void begin_wave();
  void take_answer(int rank, Status status);
  std::optional<Finding> end_wave();
  std::optional<Finding> judge_lateness(const Statuses& answers);
  void judge_silence();
  void announce(Finding finding);
  [[nodiscard]] RankSet silent_for(Time time) const;
  [[nodiscard]] bool is_led() const { return now_ < led_until_; }

  Transport* transport_;
  Limits limits_;
  const Log* log_;
  std::function<Status()> look_;
  Time period_;  // between inquiries
  Time patience_;  // how long this rank is stuck before it asks
  Time now_{};

  Wave wave_;
  bool is_in_wave_ = false;
  Statuses last_answers_;
  std::map<int, Time> unanswered_;  // since when, by rank; those are not asked again
  bool is_jam_unexplained_ = false;  // every rank answers, yet a transfer does not move
  Time led_until_{};  // until then a lower rank reports late ranks
  Time deferred_until_{};  // until then this rank starts no inquiry
  Time next_late_warning_{};
  RankSet warned_of_silence_;

  std::optional<Finding> breakdown_;
  Time breakdown_due_{};
};

}  // namespace roundel::watchdog
