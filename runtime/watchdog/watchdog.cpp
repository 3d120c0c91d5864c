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

constexpr Time kLongestPatience = 5s;
constexpr Time kLongestPeriod = 1s;
constexpr Time kLongestWave = 2s;
constexpr Time kLongestUnreportedSilence = 10s;
/// The time that messages get to leave this rank before MPI is abandoned.
constexpr Time kTimeToTell = 5 * kTick;

std::string begin_message(Topic topic, std::uint64_t wave) {
  std::string text;
  wire::put_raw(text, topic);
  wire::put_number(text, wave);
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

std::string explain_jam(const RankSet& jammed, Time time, std::string_view outcome) {
  return fmt::format(
      "on {}, a transfer or GPU work has not moved for {} s, although every rank responds. Look "
      "for a hung GPU, or a fault in the network that NCCL uses (NCCL_DEBUG=INFO). {}",
      jammed.describe(), in_seconds(time), outcome);
}

}  // namespace

Limits Limits::from(const Settings& settings) {
  const bool checks_stalls = settings.stall_check_disable == 0;
  return {std::chrono::seconds(settings.deadlock_seconds),
          std::chrono::seconds(checks_stalls ? settings.stall_check_seconds : 0),
          std::chrono::seconds(checks_stalls ? settings.stall_shutdown_seconds : 0),
          std::chrono::seconds(settings.unresponsive_seconds)};
}

Watchdog::Watchdog(Transport& transport, Limits limits, const Log& log,
                   std::function<Status()> look)
    : transport_(&transport), limits_(limits), log_(&log), look_(std::move(look)) {
  patience_ = kLongestPatience;
  for (const Time limit :
       {limits.deadlock_grace, limits.late_warning, limits.late_limit, limits.silence_limit}) {
    if (limit > 0s) patience_ = std::min(patience_, limit / 2);
  }
  period_ = std::min(patience_ / 2, kLongestPeriod);
  // Lower ranks start sooner, so that the rest seldom start at all.
  patience_ += kTick * std::bit_width(static_cast<unsigned>(transport.rank()));
}

std::optional<Finding> Watchdog::tick(Time now, Time stuck_for) {
  now_ = now;
  while (const std::optional<OobMessage> message = transport_->receive_oob(OobQueue::kWatchdog))
    read(*message);
  if (breakdown_) return now >= breakdown_due_ ? breakdown_ : std::nullopt;
  if (stuck_for < patience_ || now < deferred_until_) {
    is_in_wave_ = is_jam_unexplained_ = false;
    return std::nullopt;
  }
  if (!is_in_wave_ && now >= wave_.begun + period_) begin_wave();
  if (!is_in_wave_ || (!wave_.is_complete() && now < wave_.begun + kLongestWave)) return {};
  return end_wave();
}

void Watchdog::read(const OobMessage& message) {
  wire::Reader reader(message.text);
  const auto topic = reader.raw<Topic>();
  const std::uint64_t wave = reader.number();
  if (topic == Topic::kAnswer) {
    unanswered_.erase(message.peer);
    if (is_in_wave_ && wave == wave_.number) take_answer(message.peer, Status::decode(reader));
  } else if (topic != Topic::kBreakdown) {
    std::string answer = begin_message(Topic::kAnswer, wave);
    look_().encode(answer);
    transport_->send_oob(OobQueue::kWatchdog, message.peer, std::move(answer));
    if (message.peer > transport_->rank()) return;
    led_until_ = now_ + 2 * kLongestWave;
    if (topic == Topic::kQuestion) deferred_until_ = led_until_;
  } else if (!breakdown_) {
    breakdown_ = {Finding::Cause::kBreakdown, std::string(reader.text()), RankSet::decode(reader)};
    breakdown_due_ = now_ + kTimeToTell;
  }
}

void Watchdog::begin_wave() {
  wave_ = {wave_.number + 1, now_, RankSet(transport_->rank()), {}};
  is_in_wave_ = true;
  take_answer(transport_->rank(), look_());
}

void Watchdog::take_answer(int rank, Status status) {
  const Topic topic = is_jam_unexplained_ ? Topic::kQuestionForAll : Topic::kQuestion;
  for (const auto& [set, members] : status.members) {
    for (const int group_rank : members.without(wave_.asked).list()) {
      if (unanswered_.try_emplace(group_rank, now_).second) {
        transport_->send_oob(OobQueue::kWatchdog, group_rank, begin_message(topic, wave_.number));
      }
    }
    wave_.asked.merge(members);
  }
  wave_.answers[rank] = std::move(status);
}

std::optional<Finding> Watchdog::end_wave() {
  is_in_wave_ = false;
  const Statuses before = std::exchange(last_answers_, std::move(wave_.answers));
  const bool have_all_answered = last_answers_.size() == wave_.asked.size();
  is_jam_unexplained_ = have_all_answered && !find_jam(last_answers_, patience_).empty();
  if (!have_all_answered) {
    judge_silence();
    return std::nullopt;
  }
  warned_of_silence_ = {};
  if (limits_.deadlock_grace > 0s) {
    const RankSet deadlocked = find_deadlock(before, last_answers_, limits_.deadlock_grace);
    if (!deadlocked.empty()) {
      return Finding{Finding::Cause::kDeadlock, explain_deadlock(last_answers_, deadlocked)};
    }
  }
  return is_led() ? std::nullopt : judge_lateness(last_answers_);
}

std::optional<Finding> Watchdog::judge_lateness(const Statuses& answers) {
  if (const Time limit = limits_.late_limit; limit > 0s) {
    constexpr std::string_view kEnd = "That is the limit of ROUNDEL_STALL_SHUTDOWN_TIME_SECONDS";
    if (const RankSet jammed = find_jam(answers, limit); !jammed.empty()) {
      announce({Finding::Cause::kBreakdown, explain_jam(jammed, limit, kEnd)});
      return std::nullopt;
    }
    if (const Lateness late = find_lateness(answers, limit); !late.ranks.empty()) {
      return Finding{Finding::Cause::kLateness, explain_lateness(late, kEnd), late.ranks};
    }
  }
  const Time age = limits_.late_warning;
  if (age == 0s || now_ < next_late_warning_) return std::nullopt;
  const std::string outcome =
      limits_.late_limit > 0s
          ? fmt::format("The job ends at {} s", in_seconds(limits_.late_limit))
          : "The job goes on; ROUNDEL_STALL_SHUTDOWN_TIME_SECONDS would set a limit";
  const RankSet jammed = find_jam(answers, age);
  const Lateness late = find_lateness(answers, age);
  if (jammed.empty() && late.ranks.empty()) return std::nullopt;
  log_->write(Log::Level::kWarning,
              jammed.empty() ? explain_lateness(late, outcome) : explain_jam(jammed, age, outcome));
  next_late_warning_ = now_ + age;
  return std::nullopt;
}

void Watchdog::judge_silence() {
  const Time limit = limits_.silence_limit;
  const int self = transport_->rank();
  if (limit > 0s && !silent_for(limit).empty()) {
    // Ranks that went silent together may have been asked one inquiry apart.
    const RankSet silent = silent_for(std::max(limit - 2 * kLongestWave, limit / 2));
    return announce({Finding::Cause::kBreakdown, explain_silence(silent, self, limit), silent});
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

void Watchdog::announce(Finding finding) {
  std::string message = begin_message(Topic::kBreakdown, 0);
  wire::put_text(message, finding.text);
  finding.accused.encode(message);
  for (const auto& [rank, status] : last_answers_) {
    if (rank != transport_->rank()) transport_->send_oob(OobQueue::kWatchdog, rank, message);
  }
  breakdown_ = std::move(finding);
  breakdown_due_ = now_ + kTimeToTell;
}

RankSet Watchdog::silent_for(Time time) const {
  RankSet silent;
  for (const auto& [rank, since] : unanswered_) {
    if (now_ - since >= time && wave_.asked.contains(rank)) silent.merge(RankSet(rank));
  }
  return silent;
}

}  // namespace roundel::watchdog
