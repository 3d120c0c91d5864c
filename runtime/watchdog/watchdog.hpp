// Finds out why this rank is stuck, by asking the ranks that it needs.
//
// Rounds of negotiation need every member, so questions go as letters, which need only the two.
// The coordinator answers them whatever the program is doing. A rank that answers is late or part
// of a deadlock; one that does not is frozen or cut off.
//
// A rank that is being asked by a lower one leaves the inquiry to it, since that one needs all the
// ranks that it needs. So a stuck job sends a few letters for each rank in a second, and a job that
// is not stuck sends none.
#pragma once

#include <functional>

#include "ops/transport.hpp"
#include "runtime/base/log.hpp"
#include "runtime/watchdog/status.hpp"

namespace roundel::watchdog {

/// Zero turns each of them off. A plain value.
struct Limits {
  static Limits from(const Settings& settings);

  [[nodiscard]] bool are_all_off() const {
    return deadlock_grace + late_warning + late_limit + silence_limit == Time();
  }

  Time deadlock_grace{};
  Time late_warning{};
  Time late_limit{};
  Time silence_limit{};
};

/// Why the job must end. A plain value.
struct Finding {
  enum class Cause : std::uint8_t {
    kDeadlock,
    kLateness,
    kBreakdown,  // rounds no longer end, so the ranks cannot close their sets by a vote
  };

  Cause cause;
  std::string text;
  RankSet accused{};
};

/// Transport's threading rule applies.
class Watchdog {
 public:
  /// `look` gives this rank's status.
  Watchdog(Transport& transport, Limits limits, const Log& log, std::function<Status()> look);

  [[nodiscard]] bool is_on() const { return !limits_.are_all_off(); }
  /// Call it on every tick. `stuck_for` is the age of the oldest thing that this rank waits for.
  std::optional<Finding> tick(Time now, Time stuck_for);
  /// Whether a finding is known, and is being held back until the others have heard of it.
  [[nodiscard]] bool has_finding() const { return breakdown_.has_value(); }

 private:
  /// One question to each rank that is needed.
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
  Time period_;    // between waves
  Time patience_;  // before the first
  Time now_{};

  Wave wave_;
  bool is_in_wave_ = false;
  Statuses last_answers_;
  std::map<int, Time> unanswered_;  // since when, by rank; those get no further question
  bool is_jam_unexplained_ = false;
  Time led_until_{};
  Time deferred_until_{};
  Time next_late_warning_{};
  RankSet warned_of_silence_;

  std::optional<Finding> breakdown_;
  Time breakdown_due_{};
};

}  // namespace roundel::watchdog
