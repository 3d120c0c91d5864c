// The watchdog: finds out why this rank is stuck, by asking the ranks that it is waiting for.
//
// A round of negotiation needs every member, so the questions go as out-of-band messages, which
// need only the two ranks. The coordinator thread answers them whatever the program is doing. A
// rank that answers is late or part of a deadlock; one that does not is frozen or cut off.
//
// The ranks have an order of precedence. When an earlier rank asks this one, this one stops asking:
// that rank goes on to ask every rank that this one waits for. So a stuck job sends a few messages
// for each rank in a second, and a job that is not stuck sends none.
//
// One asker cannot see that the link between two other ranks is cut. So if every rank answers and a
// transfer is still stalled, it has the others *ping* a few of the ranks that they wait for, in
// turn. A rank whose ping goes unanswered makes inquiries of its own.
#pragma once

#include <functional>
#include <set>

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
    std::set<int> asked{};
    std::set<SharedRanks::Key> sets_asked{};  // those whose members are all in `asked`
    Statuses answers{};
    std::set<SharedRanks::Key> sets_awaited{};  // those that are being fetched for the catalog
    std::vector<OobMessage> held{};             // the answers that name one of them

    [[nodiscard]] bool is_complete() const { return answers.size() == asked.size(); }
  };

  void read(const OobMessage& message);
  void send(int rank, std::string text);
  /// This rank's status, which is made at most once in a tick.
  const Status& own_status();
  void give_way(int asker, bool is_to_ping);
  void send_set(int asker, SharedRanks::Key key);
  void ping();
  [[nodiscard]] bool has_lost_a_ping() const;

  void begin_inquiry();
  void read_answer(const OobMessage& message, wire::Reader& reader);
  void take_set(const SharedRanks& ranks);
  void take_answer(int rank, Status status);
  std::optional<Hang> end_inquiry();
  std::optional<Hang> judge_lateness(const Statuses& answers);
  void judge_silence();
  void announce(Hang hang);
  [[nodiscard]] RankSet silent_for(Time time) const;
  [[nodiscard]] bool has_given_way() const { return now_ < gives_way_until_; }

  Transport* transport_;
  Timeouts timeouts_;
  const Log* log_;
  std::function<Status()> make_status_;
  Time period_;               // between inquiries
  Time stagger_;              // how much later than the first rank this one acts
  Time first_inquiry_after_;  // how long this rank is stuck before it asks
  Time now_{};
  std::optional<Status> own_status_;  // of this tick

  Inquiry inquiry_;
  bool is_inquiring_ = false;
  Statuses last_answers_;
  SetCatalog catalog_;
  std::map<int, Time> unanswered_;     // since when, by rank; those are not asked again
  bool is_stall_unexplained_ = false;  // every rank answers, yet a transfer does not move
  Time gives_way_until_{};             // until then an earlier rank asks, and reports late ranks
  Time quiet_until_{};                 // until then this rank neither asks nor pings
  Time next_late_warning_{};
  RankSet warned_of_silence_;

  RankSet to_ping_;  // the ranks that this one needed at its last pings
  std::uint64_t pings_ = 0;
  Time next_pings_{};

  std::optional<Hang> breakdown_;
  Time breakdown_due_{};
};

}  // namespace roundel::watchdog
