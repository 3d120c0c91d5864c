// Rank 0's Chrome trace of every rank's events: a process for each tensor, as in Horovod, with a
// thread in it for each rank.
//
// Clocks are compared through the votes. No rank can leave a round before every other has entered
// it, which bounds each clock's offset from both sides, and an offset is moved as little as keeps
// it within the latest bounds. So drift is followed, and no effect is shown before its cause.
#pragma once

#include <filesystem>
#include <fstream>
#include <map>

#include "runtime/trace/events.hpp"

namespace roundel::trace {

/// One thread at a time.
class Timeline {
 public:
  /// Names beyond this many share the rows of unnamed operations.
  static constexpr std::size_t kMostRows = 10'000;

  /// The file is a whole JSON array after each write. Throws UsageError, and then keeps the old
  /// one.
  void open(const std::filesystem::path& path, bool marks_cycles, Nanoseconds now);
  void close();
  /// Empty while none is open.
  [[nodiscard]] const std::filesystem::path& path() const { return path_; }

  /// Rank 0's events must come before those of the same rounds from other ranks.
  void add(int rank, std::string_view host, const std::vector<Event>& events);
  /// If that fails, it closes the file as it last was, and throws UsageError.
  void flush();

 private:
  struct Track {
    int id = 0;
    Nanoseconds latest = 0;
    bool is_busy = false;
  };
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
    Row* row = nullptr;  // while a file is open
  };
  struct Source {
    std::string host;
    Nanoseconds offset = 0;  // of its clock, ahead of ours
    std::map<std::uint64_t, Span> spans;
  };

  void note_own_round(const Event& round);
  void follow_clock(Source& source, const Event& round) const;
  void advance(int rank, const Event& event);
  void place(int rank, Span& span);
  Row& row_named(const std::string& name);
  void begin(int rank, Span& span, Nanoseconds time);
  void write_on_track(int rank, const Span& span, Nanoseconds time, std::string_view fields);
  void write(std::string_view record);

  std::map<int, Source> sources_;
  std::map<std::uint64_t, Event> own_rounds_;

  std::filesystem::path path_;
  std::ofstream file_;
  std::uintmax_t written_ = 0;  // up to the closing bracket
  std::string unwritten_;
  Nanoseconds origin_ = 0;
  bool marks_cycles_ = false;
  std::map<std::string, Row> rows_;
  int last_id_ = 0;
};

}  // namespace roundel::trace
