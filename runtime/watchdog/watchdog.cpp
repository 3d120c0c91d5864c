#include "runtime/watchdog/watchdog.hpp"

#include <fmt/format.h>

#include <bit>
#include <utility>

#include "runtime/base/backoff.hpp"
#include "runtime/watchdog/diagnosis.hpp"

namespace roundel::watchdog {
namespace {

using namespace std::chrono_literals;

/// The kind of a watchdog's message.
enum class Topic : std::uint8_t {
  kQuestion,
  kQuestionForAll,  // a transfer is stalled though all answer: each should ask its own peers
  kAnswer,
  kBreakdown,
};

constexpr Time kLatestFirstInquiry = 5s;
constexpr Time kLongestPeriod = 1s;
constexpr Time kLongestInquiry = 2s;
constexpr Time kLongestUnreportedSilence = 10s;
/// The time that messages get to leave this rank before MPI is abandoned.
constexpr Time kTimeToTell = 5 * kTick;

std::string begin_message(Topic topic, std::uint64_t inquiry) {
  std::string text;
  wire::put_raw(text, topic);
  wire::put_number(text, inquiry);
  return text;
}

std::int64_t in_seconds(Time time) { return time / 1s; }

std::string explain_silence(const RankSet& silent, int asker, Time time) {
  const bool is_one = silent.size() == 1;
  return fmt::format(
      "{} {} not responding: rank {} has had no answer for {} s. A rank that is only late still "
      "answers, so {} stopped or frozen, or a host or a link is down",
      silent.describe(), is_one ? "is" : "are", asker, in_seconds(time),
      is_one ? "its process is" : "their processes are");
}

std::string explain_lateness(const Lateness& lateness, std::string_view outcome) {
  const bool is_one = lateness.ranks.size() == 1;
  return fmt::format(
      "{} {} late: others have waited {} s. {}, and may be validating, saving or loading data. "
      "{}.\n{}",
      lateness.ranks.describe(), is_one ? "is" : "are", in_seconds(lateness.longest_wait),
      is_one ? "It responds" : "They respond", outcome, lateness.listing);
}

std::string explain_stalled_transfer(const RankSet& stalled, Time time, std::string_view outcome) {
  return fmt::format(
      "on {}, a transfer or GPU work has not moved for {} s, although every rank responds. Look "
      "for a hung GPU, or a fault in the network that NCCL uses (NCCL_DEBUG=INFO). {}",
      stalled.describe(), in_seconds(time), outcome);
}

}  // namespace

Timeouts Timeouts::from(const Settings& settings) {
  const bool checks_stalls = settings.stall_check_disable == 0;
  return {std::chrono::seconds(settings.deadlock_seconds),
          std::chrono::seconds(checks_stalls ? settings.stall_check_seconds : 0),
          std::chrono::seconds(checks_stalls ? settings.stall_shutdown_seconds : 0),
          std::chrono::seconds(settings.unresponsive_seconds)};
}

Watchdog::Watchdog(Transport& transport, Timeouts timeouts, const Log& log,
                   std::function<Status()> own_status)
    : transport_(&transport), timeouts_(timeouts), log_(&log), own_status_(std::move(own_status)) {
  first_inquiry_after_ = kLatestFirstInquiry;
  for (const Time limit : {timeouts.deadlock_grace, timeouts.late_warning, timeouts.late_limit,
                           timeouts.silence_limit}) {
    if (limit > 0s) first_inquiry_after_ = std::min(first_inquiry_after_, limit / 2);
  }
  period_ = std::min(first_inquiry_after_ / 2, kLongestPeriod);
  // Lower ranks start sooner, so that the rest seldom start at all.
  first_inquiry_after_ += kTick * std::bit_width(static_cast<unsigned>(transport.rank()));
}

std::optional<Hang> Watchdog::tick(Time now, Time stuck_for) {
  now_ = now;
  while (const std::optional<OobMessage> message = transport_->receive_oob(OobQueue::kWatchdog))
    read(*message);
  if (breakdown_) return now >= breakdown_due_ ? breakdown_ : std::nullopt;
  if (stuck_for < first_inquiry_after_ || now < no_inquiry_until_) {
    is_inquiring_ = is_stall_unexplained_ = false;
    return std::nullopt;
  }
  if (!is_inquiring_ && now >= inquiry_.begun + period_) begin_inquiry();
  if (!is_inquiring_ || (!inquiry_.is_complete() && now < inquiry_.begun + kLongestInquiry))
    return {};
  return end_inquiry();
}

void Watchdog::read(const OobMessage& message) {
  wire::Reader reader(message.text);
  const auto topic = reader.raw<Topic>();
  const std::uint64_t inquiry = reader.number();
  if (topic == Topic::kAnswer) {
    unanswered_.erase(message.peer);
    if (is_inquiring_ && inquiry == inquiry_.number)
      take_answer(message.peer, Status::decode(reader));
  } else if (topic != Topic::kBreakdown) {
    std::string answer = begin_message(Topic::kAnswer, inquiry);
    own_status_().encode(answer);
    transport_->send_oob(OobQueue::kWatchdog, message.peer, std::move(answer));
    if (message.peer > transport_->rank()) return;
    asked_by_lower_until_ = now_ + 2 * kLongestInquiry;
    if (topic == Topic::kQuestion) no_inquiry_until_ = asked_by_lower_until_;
  } else if (!breakdown_) {
    breakdown_ = {Hang::Cause::kBreakdown, std::string(reader.text()), RankSet::decode(reader)};
    breakdown_due_ = now_ + kTimeToTell;
  }
}

void Watchdog::begin_inquiry() {
  inquiry_ = {inquiry_.number + 1, now_, RankSet(transport_->rank()), {}};
  is_inquiring_ = true;
  take_answer(transport_->rank(), own_status_());
}

void Watchdog::take_answer(int rank, Status status) {
  const Topic topic = is_stall_unexplained_ ? Topic::kQuestionForAll : Topic::kQuestion;
  const RankSet needed = status.needed();
  for (const int peer : needed.without(inquiry_.asked).list()) {
    if (unanswered_.try_emplace(peer, now_).second) {
      transport_->send_oob(OobQueue::kWatchdog, peer, begin_message(topic, inquiry_.number));
    }
  }
  inquiry_.asked.merge(needed);
  inquiry_.answers[rank] = std::move(status);
}

std::optional<Hang> Watchdog::end_inquiry() {
  is_inquiring_ = false;
  const Statuses before = std::exchange(last_answers_, std::move(inquiry_.answers));
  const bool have_all_answered = last_answers_.size() == inquiry_.asked.size();
  is_stall_unexplained_ =
      have_all_answered && !find_stalled_transfers(last_answers_, first_inquiry_after_).empty();
  if (!have_all_answered) {
    judge_silence();
    return std::nullopt;
  }
  warned_of_silence_ = {};
  if (timeouts_.deadlock_grace > 0s) {
    const RankSet deadlocked = find_deadlock(before, last_answers_, timeouts_.deadlock_grace);
    if (!deadlocked.empty()) {
      return Hang{Hang::Cause::kDeadlock, explain_deadlock(last_answers_, deadlocked)};
    }
  }
  return is_asked_by_lower_rank() ? std::nullopt : judge_lateness(last_answers_);
}

std::optional<Hang> Watchdog::judge_lateness(const Statuses& answers) {
  if (const Time limit = timeouts_.late_limit; limit > 0s) {
    constexpr std::string_view kEnd = "That is the limit of ROUNDEL_STALL_SHUTDOWN_TIME_SECONDS";
    if (const RankSet stalled = find_stalled_transfers(answers, limit); !stalled.empty()) {
      announce({Hang::Cause::kBreakdown, explain_stalled_transfer(stalled, limit, kEnd)});
      return std::nullopt;
    }
    if (const Lateness late = find_lateness(answers, limit); !late.ranks.empty()) {
      return Hang{Hang::Cause::kLateness, explain_lateness(late, kEnd), late.ranks};
    }
  }
  const Time age = timeouts_.late_warning;
  if (age == 0s || now_ < next_late_warning_) return std::nullopt;
  const std::string outcome =
      timeouts_.late_limit > 0s
          ? fmt::format("The job ends at {} s", in_seconds(timeouts_.late_limit))
          : "The job goes on; ROUNDEL_STALL_SHUTDOWN_TIME_SECONDS would set a limit";
  const RankSet stalled = find_stalled_transfers(answers, age);
  const Lateness late = find_lateness(answers, age);
  if (stalled.empty() && late.ranks.empty()) return std::nullopt;
  log_->write(Log::Level::kWarning, stalled.empty()
                                        ? explain_lateness(late, outcome)
                                        : explain_stalled_transfer(stalled, age, outcome));
  next_late_warning_ = now_ + age;
  return std::nullopt;
}

void Watchdog::judge_silence() {
  const Time limit = timeouts_.silence_limit;
  const int self = transport_->rank();
  if (limit > 0s && !silent_for(limit).empty()) {
    // Ranks that went silent together may have been asked one inquiry apart.
    const RankSet silent = silent_for(std::max(limit - 2 * kLongestInquiry, limit / 2));
    return announce({Hang::Cause::kBreakdown, explain_silence(silent, self, limit), silent});
  }
  const RankSet silent = silent_for(kLongestUnreportedSilence);
  if (silent.without(warned_of_silence_).empty()) return;
  warned_of_silence_ = silent;
  log_->write(
      Log::Level::kWarning,
      explain_silence(silent, self, kLongestUnreportedSilence) +
          (limit == 0s ? ""
                       : fmt::format(". The job ends at {} s (ROUNDEL_UNRESPONSIVE_SECONDS)",
                                     in_seconds(limit))));
}

void Watchdog::announce(Hang hang) {
  std::string message = begin_message(Topic::kBreakdown, 0);
  wire::put_text(message, hang.text);
  hang.culprits.encode(message);
  for (const auto& [rank, status] : last_answers_) {
    if (rank != transport_->rank()) transport_->send_oob(OobQueue::kWatchdog, rank, message);
  }
  breakdown_ = std::move(hang);
  breakdown_due_ = now_ + kTimeToTell;
}

RankSet Watchdog::silent_for(Time time) const {
  RankSet silent;
  for (const auto& [rank, since] : unanswered_) {
    if (now_ - since >= time && inquiry_.asked.contains(rank)) silent.merge(RankSet(rank));
  }
  return silent;
}

}  // namespace roundel::watchdog
