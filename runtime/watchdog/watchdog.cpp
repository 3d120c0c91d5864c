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
  kQuestionAndPing,  // a transfer is stalled though all answer: each should ping its own peers
  kAnswer,
  kSetRequest,  // for a set that an answer has named by its key
  kSet,
  kPing,
  kPong,
  kBreakdown,
};

constexpr Time kLatestFirstInquiry = 5s;
constexpr Time kLongestPeriod = 1s;
constexpr Time kLongestInquiry = 2s;
constexpr Time kLongestUnreportedSilence = 10s;
/// The time that messages get to leave this rank before MPI is abandoned.
constexpr Time kTimeToTell = 5 * kTick;
constexpr std::size_t kMostPingsInAPeriod = 32;
/// This keeps the message that goes to every rank short. The launcher is told of no more anyway.
constexpr std::size_t kMostRunsOfCulprits = 1024;
constexpr int kRanksInOwnOrder = 16;
/// A prime near 2^32 divided by the golden ratio, whose multiples are evenly scattered.
constexpr std::uint32_t kScatter = 2'654'435'761;

/// A rank's place in the order of precedence: the number of ticks by which it delays its first
/// inquiry, and then its rank. Each tick has twice as many ranks as the one before, so the first
/// few ranks to ask stop the rest from asking. All but the lowest ranks are scattered over the
/// ticks, so that this also works when only a part of the job is stuck, such as its upper half.
std::pair<int, int> precedence_of(int rank) {
  const auto width = [](std::uint32_t number) { return static_cast<int>(std::bit_width(number)); };
  const auto number = static_cast<std::uint32_t>(rank);
  if (rank < kRanksInOwnOrder) return {width(number), rank};
  return {width(kRanksInOwnOrder) + width(number * kScatter >> 17), rank};
}

/// `number` is that of the inquiry, or the key of a set.
std::string begin_message(Topic topic, std::uint64_t number = 0) {
  std::string text;
  wire::put_raw(text, topic);
  wire::put_number(text, number);
  return text;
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
    : transport_(&transport), timeouts_(timeouts), log_(&log), make_status_(std::move(own_status)) {
  first_inquiry_after_ = kLatestFirstInquiry;
  for (const Time limit : {timeouts.deadlock_grace, timeouts.late_warning, timeouts.late_limit,
                           timeouts.silence_limit}) {
    if (limit > 0s) first_inquiry_after_ = std::min(first_inquiry_after_, limit / 2);
  }
  period_ = std::min(first_inquiry_after_ / 2, kLongestPeriod);
  stagger_ = kTick * precedence_of(transport.rank()).first;
  first_inquiry_after_ += stagger_;
}

std::optional<Hang> Watchdog::tick(Time now, Time stuck_for) {
  now_ = now;
  own_status_.reset();
  while (const std::optional<OobMessage> message = transport_->receive_oob(OobQueue::kWatchdog))
    read(*message);
  if (breakdown_) return now >= breakdown_due_ ? breakdown_ : std::nullopt;
  const bool is_quiet = stuck_for < first_inquiry_after_ || now < quiet_until_;
  if (is_quiet || (has_given_way() && !has_lost_a_ping())) {
    is_inquiring_ = is_stall_unexplained_ = false;
    catalog_ = {};
    if (!is_quiet && now >= next_pings_) ping();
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
  const std::uint64_t number = reader.number();
  switch (topic) {
    case Topic::kQuestion:
    case Topic::kQuestionAndPing: {
      std::string answer = begin_message(Topic::kAnswer, number);
      own_status().encode(answer);
      send(message.peer, std::move(answer));
      return give_way(message.peer, topic == Topic::kQuestionAndPing);
    }
    case Topic::kAnswer:
      unanswered_.erase(message.peer);
      if (is_inquiring_ && number == inquiry_.number) read_answer(message, reader);
      return;
    case Topic::kSetRequest: return send_set(message.peer, number);
    case Topic::kSet: return take_set(SharedRanks(RankSet::decode(reader)));
    case Topic::kPing: return send(message.peer, begin_message(Topic::kPong));
    case Topic::kPong: unanswered_.erase(message.peer); return;
    case Topic::kBreakdown:
      if (breakdown_) return;
      breakdown_ = {Hang::Cause::kBreakdown, std::string(reader.text()), RankSet::decode(reader)};
      breakdown_due_ = now_ + kTimeToTell;
  }
}

void Watchdog::send(int rank, std::string text) {
  transport_->send_oob(OobQueue::kWatchdog, rank, std::move(text));
}

const Status& Watchdog::own_status() {
  if (!own_status_) own_status_ = make_status_();
  return *own_status_;
}

void Watchdog::give_way(int asker, bool is_to_ping) {
  if (precedence_of(asker) > precedence_of(transport_->rank())) return;
  // Without the stagger, all ranks would take over at once from an asker that has stopped.
  gives_way_until_ = now_ + 2 * kLongestInquiry + stagger_;
  quiet_until_ = is_to_ping ? Time() : gives_way_until_;
}

/// Sends the asker a set that it has requested. If this rank no longer waits for that set, it sends
/// nothing, and the asker finds that out in its next inquiry.
void Watchdog::send_set(int asker, SharedRanks::Key key) {
  const std::vector<SharedRanks> sets = own_status().needed();
  const auto set = std::ranges::find(sets, key, &SharedRanks::key);
  if (set == sets.end()) return;
  std::string message = begin_message(Topic::kSet);
  (*set)->encode(message);
  send(asker, std::move(message));
}

void Watchdog::ping() {
  next_pings_ = now_ + period_;
  to_ping_ = {};
  for (const SharedRanks& ranks : own_status().needed()) to_ping_.merge(*ranks);
  const int self = transport_->rank();
  const std::vector<int> peers = to_ping_.without(RankSet(self)).list();
  // Steps of a prime reach every peer in turn. The ranks of a host start far apart, so between them
  // they soon try every other host.
  const std::uint32_t start = static_cast<std::uint32_t>(self) * kScatter;
  for (std::size_t left = std::min(peers.size(), kMostPingsInAPeriod); left > 0; --left) {
    const int peer = peers[(start + pings_++) % peers.size() * kScatter % peers.size()];
    if (unanswered_.try_emplace(peer, now_).second) send(peer, begin_message(Topic::kPing));
  }
}

bool Watchdog::has_lost_a_ping() const {
  return std::ranges::any_of(unanswered_, [this](const auto& entry) {
    return now_ - entry.second >= first_inquiry_after_ && to_ping_.contains(entry.first);
  });
}

void Watchdog::begin_inquiry() {
  inquiry_ = {inquiry_.number + 1, now_, {transport_->rank()}};
  is_inquiring_ = true;
  for (const SharedRanks& ranks : own_status().needed()) catalog_.add(ranks);
  take_answer(transport_->rank(), own_status());
}

void Watchdog::read_answer(const OobMessage& message, wire::Reader& reader) {
  std::vector<SharedRanks::Key> unknown;
  Status status = Status::decode(reader, catalog_, unknown);
  if (unknown.empty()) return take_answer(message.peer, std::move(status));
  inquiry_.held.push_back(message);
  for (const SharedRanks::Key key : unknown) {
    if (inquiry_.sets_awaited.insert(key).second) {
      send(message.peer, begin_message(Topic::kSetRequest, key));
    }
  }
}

void Watchdog::take_set(const SharedRanks& ranks) {
  catalog_.add(ranks);
  inquiry_.sets_awaited.erase(ranks.key());
  if (!inquiry_.sets_awaited.empty()) return;
  for (const OobMessage& answer : std::exchange(inquiry_.held, {})) read(answer);
}

void Watchdog::take_answer(int rank, Status status) {
  const Topic topic = is_stall_unexplained_ ? Topic::kQuestionAndPing : Topic::kQuestion;
  for (const SharedRanks& ranks : status.needed()) {
    if (!inquiry_.sets_asked.insert(ranks.key()).second) continue;
    for (const int peer : ranks->list()) {
      if (inquiry_.asked.insert(peer).second && unanswered_.try_emplace(peer, now_).second) {
        send(peer, begin_message(topic, inquiry_.number));
      }
    }
  }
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
  return has_given_way() ? std::nullopt : judge_lateness(last_answers_);
}

std::optional<Hang> Watchdog::judge_lateness(const Statuses& answers) {
  if (const Time limit = timeouts_.late_limit; limit > 0s) {
    constexpr std::string_view kEnd =
        "The job ends now, at the limit set by ROUNDEL_STALL_SHUTDOWN_TIME_SECONDS";
    if (const RankSet stalled = find_stalled_transfers(answers, limit); !stalled.empty()) {
      announce({Hang::Cause::kBreakdown, explain_stalled_transfer(answers, stalled, limit, kEnd)});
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
          : "The job goes on; to end it after such a wait, set ROUNDEL_STALL_SHUTDOWN_TIME_SECONDS";
  const RankSet stalled = find_stalled_transfers(answers, age);
  const Lateness late = find_lateness(answers, age);
  if (stalled.empty() && late.ranks.empty()) return std::nullopt;
  log_->write(Log::Level::kWarning, stalled.empty()
                                        ? explain_lateness(late, outcome)
                                        : explain_stalled_transfer(answers, stalled, age, outcome));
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
  std::string message = begin_message(Topic::kBreakdown);
  wire::put_text(message, hang.text);
  hang.culprits.first_runs(kMostRunsOfCulprits).encode(message);
  for (const int rank : inquiry_.asked) {
    if (rank != transport_->rank() && !unanswered_.contains(rank)) send(rank, message);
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
