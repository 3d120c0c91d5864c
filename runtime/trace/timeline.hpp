// Writes the timeline: rank 0's Chrome trace of every rank's events. As in Horovod, each tensor is
// a "process" of the trace. Each rank is a "thread" in it.
//
// The ranks' clocks are aligned through the rounds of negotiation. No rank can leave a round before
// every other has entered it, which bounds each clock's offset from both sides. An offset is moved
// as little as keeps it within the latest bounds. So drift is followed, and no effect is shown
// before its cause.
#pragma once

#include <filesystem>
#include <fstream>
#include <map>

#include "runtime/trace/events.hpp"

namespace roundel::trace {

/// Turns the ranks' events into a Chrome trace file. One thread at a time.
class Timeline {
 public:
  /// Names beyond this many share the rows of unnamed operations.
  static constexpr std::size_t kMostRows = 10'000;

  /// Starts a new file, which is a whole JSON array after each flush. If it cannot be opened, this
  /// throws UsageError and the old file stays open.
  void open(const std::filesystem::path& path, bool marks_cycles, Nanoseconds now);
  void close();
  /// The open file, or an empty path if there is none.
  [[nodiscard]] const std::filesystem::path& path() const { return path_; }

  /// Adds a rank's events. Rank 0's must be added before other ranks' events of the same rounds.
  void add(int rank, std::string_view host, const std::vector<TimelineEvent>& events);
  /// Writes what has been added. If that fails, it restores the file to its state after the last
  /// flush, closes it, and throws UsageError.
  void flush();

 private:
  /// One rank's line within a row: a "thread" of the trace.
  struct Track {
    int id = 0;
    Nanoseconds latest = 0;
    bool is_busy = false;
  };
  /// The lines of one tensor name: a "process" of the trace.
  struct Row {
    int id = 0;
    std::map<int, Track> tracks;  // by rank
  };
  /// An operation that one rank has in flight.
  struct Span {
    Kind kind;
    std::string name;
    std::string title;  // of the span that is open
    bool is_ready = false;
    Row* row = nullptr;  // null unless a file is open
  };
  /// What is known of one rank.
  struct Source {
    std::string host;
    Nanoseconds offset = 0;  // how far its clock is ahead of rank 0's
    std::map<std::uint64_t, Span> spans;
  };

  void note_own_round(const TimelineEvent& round);
  void follow_clock(Source& source, const TimelineEvent& round) const;
  void advance(int rank, const TimelineEvent& event);
  void assign_row(int rank, Span& span);
  Row& row_named(const std::string& name);
  void begin(int rank, Span& span, Nanoseconds time);
  void write_on_track(int rank, const Span& span, Nanoseconds time, std::string_view fields);
  void write(std::string_view record);

  std::map<int, Source> sources_;
  std::map<std::uint64_t, TimelineEvent> own_rounds_;

  std::filesystem::path path_;
  std::ofstream file_;
  std::uintmax_t written_ = 0;  // up to the closing bracket
  std::string unwritten_;
  Nanoseconds start_time_ = 0;
  bool marks_cycles_ = false;
  std::map<std::string, Row> rows_;
  int last_id_ = 0;
};

}  // namespace roundel::trace
