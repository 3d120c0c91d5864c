#include "runtime/trace/tracer.hpp"

#include <fmt/format.h>

#include <utility>

#include "common/text.hpp"
#include "runtime/base/threads.hpp"

namespace roundel::trace {
namespace {

using std::chrono::milliseconds;

constexpr milliseconds kFlushPeriod{2};
constexpr milliseconds kTimelinePeriod{20};
constexpr milliseconds kSamplePeriod{500};
constexpr milliseconds kLongestRecordPeriod{30'000};
constexpr milliseconds kFlushTimeout{3000};

/// A rank's message to rank 0. It does not own its strings.
struct TraceUpdate {
  std::uint64_t flush_answered;
  bool is_last;
  std::string_view host;
  std::string_view events;
  std::string_view record;  // empty if there is no new one

  [[nodiscard]] std::string encode() const {
    std::string bytes;
    wire::put_number(bytes, flush_answered);
    wire::put_raw(bytes, is_last);
    for (const std::string_view text : {host, events, record}) wire::put_text(bytes, text);
    return bytes;
  }

  static TraceUpdate decode(std::string_view bytes) {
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
  ack_.wants_events = names_a_file(settings.timeline);
  events_.turn(ack_.wants_events);
  if (rank_ != 0 || !ack_.wants_events) return;
  timeline_.open(std::filesystem::absolute(settings.timeline), settings.timeline_mark_cycles != 0,
                 since_boot());
  request_flush();  // HOROVOD_TIMELINE may be set on this rank alone
}

Tracer::~Tracer() { stop(); }

void Tracer::begin(std::function<void()> visit_transport) {
  visit_transport_ = std::move(visit_transport);
  if (meter_ || events_.is_on()) wake();
}

void Tracer::exchange_messages(Transport& transport) {
  std::unique_lock lock(queue_mutex_);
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
    if (!timeline_.path().empty() && timeline_.path() != file) flush_and_wait(lock);
    timeline_.open(file, marks_cycles, since_boot());
    ack_.wants_events = true;
    request_flush();
  }
  has_started_timeline_ = true;
  events_.turn(true);
  wake();
}

void Tracer::stop_timeline() {
  std::unique_lock lock(mutex_);
  has_started_timeline_ = false;
  const bool was_on = rank_ == 0 && std::exchange(ack_.wants_events, false);
  events_.turn(ack_.wants_events);
  if (!was_on) return;
  flush_and_wait(lock);
  timeline_.close();
}

void Tracer::leave() {
  if (const std::lock_guard queues(queue_mutex_); !has_thread_) return;
  std::unique_lock lock(mutex_);
  is_leaving_ = true;
  if (rank_ == 0) {
    ack_.is_last = true;
    return flush_and_wait(lock);
  }
  is_flushing_ = true;
  wake();
  progress_.wait_for(lock, kFlushTimeout,
                     [this] { return self_.has_left && ack_.updates_received == self_.updates; });
}

void Tracer::stop() {
  {
    const std::lock_guard lock(queue_mutex_);
    is_stopping_ = true;
  }
  news_.notify_one();
  if (thread_.joinable()) thread_.join();
}

void Tracer::wake() {
  const std::lock_guard lock(queue_mutex_);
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
    std::unique_lock queues(queue_mutex_);
    std::vector<OobMessage> messages = std::exchange(inbox_, {});
    is_last = is_stopping_;
    has_news_ = false;
    queues.unlock();

    std::unique_lock lock(mutex_);
    if (is_last) next_record_ = {};
    rank_ == 0 ? serve_on_rank_0(std::move(messages)) : serve_on_other_rank(messages);
    if (events_.has_overflowed() && !std::exchange(has_warned_of_overflow_, true)) {
      log_.write(Log::Level::kWarning,
                 "the timeline has fallen behind and leaves out some operations, because they come "
                 "faster than rank 0 can write them. Record a shorter part of the run, or write to "
                 "a faster disk");
    }
    const milliseconds period =
        is_flushing_ ? kFlushPeriod : (events_.is_on() ? kTimelinePeriod : kTick);
    lock.unlock();
    progress_.notify_all();

    queues.lock();
    news_.wait_for(queues, period, [this] { return has_news_ || is_stopping_; });
  }
  visit_transport_();
}

void Tracer::serve_on_rank_0(std::vector<OobMessage> messages) {
  const bool is_flush_due = is_flushing_ && peers_[0].flush_answered < ack_.flush;
  const std::string own_record = record_if_due(is_flush_due);
  messages.insert(messages.begin(),
                  {0, TraceUpdate{ack_.flush, false, host_, events_.take(), own_record}.encode()});
  for (OobMessage& message : messages) {
    const int rank = message.peer;
    const std::string text = std::move(message.text);  // so that no record is held twice for long
    const TraceUpdate update = TraceUpdate::decode(text);
    Peer& peer = peers_[static_cast<std::size_t>(rank)];
    peer = {peer.updates + 1, update.flush_answered, update.is_last};
    timeline_.add(rank, update.host, TimelineEvent::decode_all(update.events));
    if (report_ && !update.record.empty()) {
      records_[static_cast<std::size_t>(rank)] = update.record;
      are_records_new_ = true;
    }
    if (rank != 0) send_ack(rank);
  }
  try {
    timeline_.flush();
  } catch (const UsageError& error) {
    log_.write(Log::Level::kError, fmt::format("{}. The job goes on without it", error.what()));
    ack_.wants_events = false;
    events_.turn(false);
    request_flush();
  }
  if (!own_record.empty()) write_report();
}

void Tracer::serve_on_other_rank(const std::vector<OobMessage>& messages) {
  for (const OobMessage& message : messages) {
    const auto ack = wire::Reader(message.text).raw<Ack>();
    if (std::tie(ack.flush, ack.updates_received) < std::tie(ack_.flush, ack_.updates_received)) {
      continue;
    }
    ack_ = ack;
    events_.turn(!ack.is_last && (ack.wants_events || has_started_timeline_));
  }
  if (self_.has_left || ack_.updates_received < self_.updates) return;
  const bool is_last = is_leaving_ || ack_.is_last;
  const bool is_flush_due = is_last || self_.flush_answered < ack_.flush;
  const std::string events = events_.take();
  const std::string record = record_if_due(is_flush_due);
  if (!is_flush_due && events.empty() && record.empty()) return;
  self_ = {self_.updates + 1, ack_.flush, is_last};
  send(0, TraceUpdate{ack_.flush, is_last, host_, events, record}.encode());
}

/// Returns this rank's record as JSON if it is time to send one, and else nothing. The period grows
/// with the job's age, so the report of a killed job lacks at most the last eighth of its run.
std::string Tracer::record_if_due(bool is_flush_due) {
  if (!record_) return {};
  const Clock::time_point now = Clock::now();
  const bool is_due = is_flush_due || now >= next_record_;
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
  const std::string opening = fmt::format(R"({}report", "version": 1, "size": {}, "ranks": [)",
                                          ReportFiles::kOpening, size_);
  std::vector<std::string_view> pieces{opening};
  for (const std::string& record : records_) {
    if (record.empty()) continue;
    if (pieces.size() > 1) pieces.emplace_back(",\n");
    pieces.emplace_back(record);
  }
  pieces.emplace_back("]}");
  if (replace_file(report_->data, pieces) || std::exchange(has_report_failed_, true)) return;
  log_.write(Log::Level::kError,
             fmt::format("cannot write {}: {}", report_->data.native(), error_text(errno)));
}

void Tracer::send_ack(int rank) {
  Ack ack = ack_;
  ack.updates_received = peers_[static_cast<std::size_t>(rank)].updates;
  std::string text;
  wire::put_raw(text, ack);
  send(rank, std::move(text));
}

void Tracer::request_flush() {
  ++ack_.flush;
  for (int rank = 1; rank < size_; ++rank) {
    if (!peers_[static_cast<std::size_t>(rank)].has_left) send_ack(rank);
  }
}

void Tracer::flush_and_wait(std::unique_lock<std::mutex>& lock) {
  request_flush();
  is_flushing_ = true;
  wake();
  progress_.wait_for(lock, kFlushTimeout, [this, flush = ack_.flush] {
    return std::ranges::all_of(peers_, [flush](const Peer& peer) {
      return peer.has_left || peer.flush_answered >= flush;
    });
  });
  is_flushing_ = false;
}

void Tracer::send(int rank, std::string text) {
  const std::lock_guard lock(queue_mutex_);
  outbox_.push_back({rank, std::move(text)});
  has_news_ = true;
  news_.notify_one();
}

}  // namespace roundel::trace
