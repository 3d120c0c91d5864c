#include "runtime/trace/tracer.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <utility>

#include "common/text.hpp"
#include "runtime/base/threads.hpp"

namespace roundel::trace {
namespace {

using std::chrono::milliseconds;

constexpr milliseconds kHurriedPeriod{2};
constexpr milliseconds kTimelinePeriod{20};
constexpr milliseconds kSamplePeriod{500};
constexpr milliseconds kLongestRecordPeriod{30'000};
constexpr milliseconds kPatienceForAnswers{3000};

/// A rank's message to rank 0. It does not own its strings.
struct Parcel {
  std::uint64_t call_answered;
  bool is_last;
  std::string_view host;
  std::string_view events;
  std::string_view record;  // empty if there is no new one

  [[nodiscard]] std::string encode() const {
    std::string bytes;
    wire::put_number(bytes, call_answered);
    wire::put_raw(bytes, is_last);
    for (const std::string_view text : {host, events, record}) wire::put_text(bytes, text);
    return bytes;
  }

  static Parcel decode(std::string_view bytes) {
    wire::Reader reader(bytes);
    return {reader.number(), reader.raw<bool>(), reader.text(), reader.text(), reader.text()};
  }
};

bool names_a_file(const std::string& timeline) {
  return !timeline.empty() && timeline != "DYNAMIC";
}

}  // namespace

std::vector<std::string> Tracer::problems_with(const Settings& settings) {
  std::vector<std::string> problems;
  if (names_a_file(settings.timeline) && !std::ofstream(settings.timeline, std::ios::app)) {
    problems.push_back(fmt::format("the timeline '{}', which cannot be written: {}",
                                   settings.timeline, error_text(errno)));
  }
  if (settings.report.empty()) return problems;
  const ReportFiles files(settings.report);
  if (std::error_code absent; equivalent(files.data, settings.timeline, absent)) {
    problems.push_back(fmt::format("the timeline '{}', which is where the report keeps its data",
                                   settings.timeline));
  } else if (const std::string problem = files.problem(); !problem.empty()) {
    problems.push_back(fmt::format("ROUNDEL_REPORT='{}', but {}", settings.report, problem));
  }
  return problems;
}

Tracer::Tracer(const Settings& settings, const Placement& placement, Log log, GpuBinding& binding)
    : rank_(placement.rank), size_(placement.size), log_(std::move(log)) {
  if (rank_ == 0) peers_.resize(static_cast<std::size_t>(size_));
  if (!settings.report.empty()) {
    meter_ = std::make_unique<StepMeter>();
    record_.emplace(rank_, *meter_, binding);
    if (rank_ == 0) report_.emplace(settings.report);
    records_.resize(peers_.size());
  }
  notice_.wants_events = names_a_file(settings.timeline);
  events_.turn(notice_.wants_events);
  if (rank_ != 0 || !notice_.wants_events) return;
  timeline_.open(std::filesystem::absolute(settings.timeline), settings.timeline_mark_cycles != 0,
                 since_boot());
  call_all();  // HOROVOD_TIMELINE may be set on this rank alone
}

Tracer::~Tracer() { stop(); }

void Tracer::begin(std::function<void()> visit_transport) {
  visit_transport_ = std::move(visit_transport);
  if (meter_ || events_.is_on()) wake();
}

void Tracer::exchange_messages(Transport& transport) {
  std::unique_lock lock(post_mutex_);
  for (OobMessage& message : std::exchange(outbox_, {})) {
    transport.send_oob(OobQueue::kTrace, message.peer, std::move(message.text));
  }
  while (auto message = transport.receive_oob(OobQueue::kTrace))
    inbox_.push_back(std::move(*message));
  if (inbox_.empty() || has_thread_) return;
  lock.unlock();
  wake();
}

void Tracer::start_timeline(const std::string& path, bool marks_cycles) {
  if (path.empty()) throw UsageError("the timeline needs the name of a file");
  const std::filesystem::path file = std::filesystem::absolute(path);
  std::unique_lock lock(mutex_);
  if (rank_ == 0) {
    if (!timeline_.path().empty() && timeline_.path() != file) await_answers(lock);
    timeline_.open(file, marks_cycles, since_boot());
    notice_.wants_events = true;
    call_all();
  }
  has_started_timeline_ = true;
  events_.turn(true);
  wake();
}

void Tracer::stop_timeline() {
  std::unique_lock lock(mutex_);
  has_started_timeline_ = false;
  const bool was_on = rank_ == 0 && std::exchange(notice_.wants_events, false);
  events_.turn(notice_.wants_events);
  if (!was_on) return;
  await_answers(lock);
  timeline_.close();
}

void Tracer::leave() {
  if (const std::lock_guard send_oob(post_mutex_); !has_thread_) return;
  std::unique_lock lock(mutex_);
  is_leaving_ = true;
  if (rank_ == 0) {
    notice_.is_last = true;
    return await_answers(lock);
  }
  is_in_a_hurry_ = true;
  wake();
  progress_.wait_for(lock, kPatienceForAnswers, [this] {
    return self_.has_left && notice_.parcels_received == self_.parcels;
  });
}

void Tracer::stop() {
  {
    const std::lock_guard lock(post_mutex_);
    is_stopping_ = true;
  }
  news_.notify_one();
  if (thread_.joinable()) thread_.join();
}

void Tracer::wake() {
  const std::lock_guard lock(post_mutex_);
  if (is_stopping_) return;
  if (!std::exchange(has_thread_, true)) {
    thread_ = start_thread("roundel trace", [this] { serve(); });
  }
  has_news_ = true;
  news_.notify_one();
}

void Tracer::serve() {
  for (bool is_last = false; !is_last;) {
    visit_transport_();
    std::unique_lock send_oob(post_mutex_);
    std::vector<OobMessage> messages = std::exchange(inbox_, {});
    is_last = is_stopping_;
    has_news_ = false;
    send_oob.unlock();

    std::unique_lock lock(mutex_);
    if (is_last) next_record_ = {};
    rank_ == 0 ? work_as_rank_0(std::move(messages)) : work_as_other_rank(messages);
    if (events_.has_overflowed() && !std::exchange(has_warned_of_overflow_, true)) {
      log_.write(Log::Level::kWarning, "the timeline has fallen behind, and leaves out operations");
    }
    const milliseconds period =
        is_in_a_hurry_ ? kHurriedPeriod : (events_.is_on() ? kTimelinePeriod : kTick);
    lock.unlock();
    progress_.notify_all();

    send_oob.lock();
    news_.wait_for(send_oob, period, [this] { return has_news_ || is_stopping_; });
  }
  visit_transport_();
}

void Tracer::work_as_rank_0(std::vector<OobMessage> messages) {
  const bool is_called_for = is_in_a_hurry_ && peers_[0].call_answered < notice_.call;
  const std::string own_record = record_if_due(is_called_for);
  messages.insert(messages.begin(),
                  {0, Parcel{notice_.call, false, host_, events_.take(), own_record}.encode()});
  for (const auto& [rank, text] : messages) {
    const Parcel parcel = Parcel::decode(text);
    Peer& peer = peers_[static_cast<std::size_t>(rank)];
    peer = {peer.parcels + 1, parcel.call_answered, parcel.is_last};
    timeline_.add(rank, parcel.host, Event::decode_all(parcel.events));
    if (report_ && !parcel.record.empty()) {
      records_[static_cast<std::size_t>(rank)] = parcel.record;
      are_records_new_ = true;
    }
    if (rank != 0) notify(rank);
  }
  try {
    timeline_.flush();
  } catch (const UsageError& error) {
    log_.write(Log::Level::kError, fmt::format("{}. The job goes on without it", error.what()));
    notice_.wants_events = false;
    events_.turn(false);
    call_all();
  }
  if (!own_record.empty()) write_report();
}

void Tracer::work_as_other_rank(const std::vector<OobMessage>& messages) {
  for (const OobMessage& message : messages) {
    const auto notice = wire::Reader(message.text).raw<Notice>();
    if (std::tie(notice.call, notice.parcels_received) <
        std::tie(notice_.call, notice_.parcels_received)) {
      continue;
    }
    notice_ = notice;
    events_.turn(!notice.is_last && (notice.wants_events || has_started_timeline_));
  }
  if (self_.has_left || notice_.parcels_received < self_.parcels) return;
  const bool is_last = is_leaving_ || notice_.is_last;
  const bool is_called_for = is_last || self_.call_answered < notice_.call;
  const std::string events = events_.take();
  const std::string record = record_if_due(is_called_for);
  if (!is_called_for && events.empty() && record.empty()) return;
  self_ = {self_.parcels + 1, notice_.call, is_last};
  send(0, Parcel{notice_.call, is_last, host_, events, record}.encode());
}

/// Returns this rank's record as JSON if it is time to send one, and else nothing. The period grows
/// with the job's age, so the report of a killed job lacks at most the last eighth of its run.
std::string Tracer::record_if_due(bool is_called_for) {
  if (!record_) return {};
  const Clock::time_point now = Clock::now();
  const bool is_due = is_called_for || now >= next_record_;
  if (now >= next_sample_ || (is_leaving_ && now >= next_sample_ - kSamplePeriod + kTick)) {
    record_->sample();
    next_sample_ = now + (meter_->is_warm() ? kSamplePeriod : milliseconds(0));
  }
  if (!is_due) return {};
  next_record_ =
      now + std::clamp<Clock::duration>((now - begun_) / 16, kSamplePeriod, kLongestRecordPeriod);
  return record_->json();
}

void Tracer::write_report() {
  if (!report_ || !std::exchange(are_records_new_, false)) return;
  std::vector<std::string_view> heard;
  std::copy_if(records_.begin(), records_.end(), std::back_inserter(heard),
               [](const std::string& record) { return !record.empty(); });
  const std::string text = fmt::format(R"({}report", "version": 1, "size": {}, "ranks": [{}]}})",
                                       ReportFiles::kOpening, size_, fmt::join(heard, ",\n"));
  if (replace_file(report_->data, text) || std::exchange(has_report_failed_, true)) return;
  log_.write(Log::Level::kError,
             fmt::format("cannot write {}: {}", report_->data.native(), error_text(errno)));
}

void Tracer::notify(int rank) {
  Notice notice = notice_;
  notice.parcels_received = peers_[static_cast<std::size_t>(rank)].parcels;
  std::string text;
  wire::put_raw(text, notice);
  send(rank, std::move(text));
}

void Tracer::call_all() {
  ++notice_.call;
  for (int rank = 1; rank < size_; ++rank) {
    if (!peers_[static_cast<std::size_t>(rank)].has_left) notify(rank);
  }
}

void Tracer::await_answers(std::unique_lock<std::mutex>& lock) {
  call_all();
  is_in_a_hurry_ = true;
  wake();
  progress_.wait_for(lock, kPatienceForAnswers, [this, call = notice_.call] {
    return std::ranges::all_of(
        peers_, [call](const Peer& peer) { return peer.has_left || peer.call_answered >= call; });
  });
  is_in_a_hurry_ = false;
}

void Tracer::send(int rank, std::string text) {
  const std::lock_guard lock(post_mutex_);
  outbox_.push_back({rank, std::move(text)});
  has_news_ = true;
  news_.notify_one();
}

}  // namespace roundel::trace
