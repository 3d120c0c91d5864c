#include "runtime/trace/timeline.hpp"

#include <fmt/format.h>

#include <system_error>

#include "common/text.hpp"

namespace roundel::trace {
namespace {

constexpr std::string_view kClosing = "\n]\n";
constexpr std::size_t kSmallestPage = 4096;
constexpr std::size_t kMostRoundsKept = 1 << 16;

std::string cannot_write(const std::filesystem::path& path) {
  return fmt::format("cannot write the timeline {}: {}", path.native(), error_text(errno));
}

/// The "tid" field of a record. Rank 0's records have none, as in Horovod.
std::string thread_field(int rank, int id) {
  return rank == 0 ? "" : fmt::format(R"(,"tid":{})", id);
}

double in_microseconds(Nanoseconds time) { return static_cast<double>(time) / 1000; }

}  // namespace

void Timeline::open(const std::filesystem::path& path, bool marks_cycles, Nanoseconds now) {
  marks_cycles_ = marks_cycles;
  if (path == path_) return;
  std::ofstream file(path, std::ios::binary);
  if (!file) throw UsageError(cannot_write(path));
  close();
  file_ = std::move(file);
  path_ = path;
  start_time_ = now;
  const auto since_epoch = std::chrono::system_clock::now().time_since_epoch();
  unwritten_ = fmt::format(
      "[\n"
      R"({{"name":"process_name","ph":"M","pid":0,"args":{{"start_time_since_epoch_in_micros":{}}}}})",
      since_epoch / std::chrono::microseconds(1));
  write(R"({"name":"process_sort_index","ph":"M","pid":0,"args":{"sort_index":0}})");
  for (auto& [rank, source] : sources_) {
    for (auto& [id, span] : source.spans) begin(rank, span, now);
  }
  flush();
}

void Timeline::close() {
  file_ = {};
  path_.clear();
  unwritten_.clear();
  written_ = 0;
  last_id_ = 0;
  rows_.clear();
  for (auto& [rank, source] : sources_) {
    for (auto& [id, span] : source.spans) span.row = nullptr;
  }
}

void Timeline::add(int rank, std::string_view host, const std::vector<TimelineEvent>& events) {
  Source& source = sources_[rank];
  source.host = host;
  for (const TimelineEvent& event : events) {
    if (event.type != TimelineEvent::Type::kRoundEnded) continue;
    rank == 0 ? note_own_round(event) : follow_clock(source, event);
  }
  for (const TimelineEvent& event : events) {
    if (event.type != TimelineEvent::Type::kRoundEnded) advance(rank, event);
  }
}

void Timeline::flush() {
  if (unwritten_.empty()) return;
  const std::size_t size = unwritten_.size();
  // In one write, so that a reader finds the file whole.
  file_.seekp(static_cast<std::streamoff>(written_)) << unwritten_.append(kClosing) << std::flush;
  unwritten_.clear();
  if (file_) {
    written_ += size;
    return;
  }
  const std::string error = cannot_write(path_);
  file_.close();
  std::error_code ignored;
  resize_file(path_, written_, ignored);
  if (written_ > 0) std::ofstream(path_, std::ios::app) << kClosing;
  close();
  throw UsageError(error);
}

void Timeline::note_own_round(const TimelineEvent& round) {
  own_rounds_[round.id] = round;
  // Round 0 is never dropped, since a rank whose first events arrive late still needs it.
  if (own_rounds_.size() > kMostRoundsKept) own_rounds_.erase(std::next(own_rounds_.begin()));
  if (!marks_cycles_ || path_.empty() || round.begun < start_time_) return;
  write(fmt::format(R"({{"ph":"i","name":"CYCLE_START","ts":{:.3f},"s":"g"}})",
                    in_microseconds(round.begun - start_time_)));
}

void Timeline::follow_clock(Source& source, const TimelineEvent& round) const {
  const auto own = own_rounds_.find(round.id);
  if (own == own_rounds_.end()) return;
  source.offset =
      std::clamp(source.offset, round.begun - own->second.time, round.time - own->second.begun);
}

void Timeline::advance(int rank, const TimelineEvent& event) {
  Source& source = sources_[rank];
  const Nanoseconds time = event.time - source.offset;
  if (event.type == TimelineEvent::Type::kSubmitted) {
    Span span{event.kind, event.text, "NEGOTIATE_" + span_name(event.kind)};
    return begin(rank, source.spans.emplace(event.id, std::move(span)).first->second, time);
  }
  Span& span = source.spans.at(event.id);
  if (!std::exchange(span.is_ready, true)) {
    write_on_track(rank, span, time, R"("ph":"E")");
    span.title = event.type == TimelineEvent::Type::kReady ? event.text : "ERROR";
    begin(rank, span, time);
  }
  if (event.type != TimelineEvent::Type::kDone) return;
  write_on_track(rank, span, time, fmt::format(R"("ph":"E","args":{{{}}})", event.text));
  if (span.row != nullptr) span.row->tracks[rank].is_busy = false;
  source.spans.erase(event.id);
}

/// Gives the span a row. Spans on a track must not overlap, so an operation whose row is busy gets
/// another, with a number after its name.
void Timeline::assign_row(int rank, Span& span) {
  std::string stem = fmt::format("{}.{}", name_of(span.kind), span.name);
  const bool has_own_row = !span.name.empty() && (rows_.size() < kMostRows || rows_.contains(stem));
  if (!has_own_row) stem = fmt::format("{}.noname", name_of(span.kind));
  for (int number = has_own_row ? 0 : 1;; ++number) {
    span.row = &row_named(number == 0 ? stem : fmt::format("{}.{}", stem, number));
    if (!std::exchange(span.row->tracks[rank].is_busy, true)) break;
  }
  Track& track = span.row->tracks[rank];
  if (track.id != 0) return;
  // Viewers take a thread's number to be unique among those of all processes and threads.
  track.id = rank == 0 ? span.row->id : static_cast<int>(kMostRows) * 100 + ++last_id_;
  write(fmt::format(R"({{"name":"thread_name","ph":"M","pid":{}{},"args":{{"name":{}}}}})",
                    span.row->id, thread_field(rank, track.id),
                    json_string(fmt::format("rank {} on {}", rank, sources_[rank].host))));
}

Timeline::Row& Timeline::row_named(const std::string& name) {
  Row& row = rows_[name];
  if (row.id != 0) return row;
  row.id = static_cast<int>(rows_.size());
  write(fmt::format(R"({{"name":"process_name","ph":"M","pid":{},"args":{{"name":{}}}}})", row.id,
                    json_string(name)));
  write(fmt::format(
      R"({{"name":"process_sort_index","ph":"M","pid":{0},"args":{{"sort_index":{0}}}}})", row.id));
  return row;
}

void Timeline::begin(int rank, Span& span, Nanoseconds time) {
  if (path_.empty()) return;
  if (span.row == nullptr) assign_row(rank, span);
  write_on_track(rank, span, time, fmt::format(R"("ph":"B","name":"{}")", span.title));
}

void Timeline::write_on_track(int rank, const Span& span, Nanoseconds time,
                              std::string_view fields) {
  if (span.row == nullptr) return;
  Track& track = span.row->tracks[rank];
  track.latest = std::max(track.latest, time - start_time_);  // the offset may have moved
  write(fmt::format(R"({{{},"ts":{:.3f},"pid":{}{}}})", fields, in_microseconds(track.latest),
                    span.row->id, thread_field(rank, track.id)));
}

/// Appends a record, padded so that it does not cross a page boundary. A kill can cut a write
/// between two pages, and the file then lacks only its closing bracket, which the format allows.
void Timeline::write(std::string_view record) {
  constexpr std::string_view kSeparator = ",\n";
  const std::size_t room = kSmallestPage - (written_ + unwritten_.size()) % kSmallestPage;
  if (kSeparator.size() + record.size() > room) unwritten_.append(room, ' ');
  unwritten_.append(kSeparator).append(record);
}

}  // namespace roundel::trace
