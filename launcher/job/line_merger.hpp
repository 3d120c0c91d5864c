// Merges many writers' text into whole, tagged lines, and keeps their progress bars in place.
#pragma once

#include <map>
#include <set>

#include "launcher/system/descriptor.hpp"

namespace roundel::launcher {

/// Merges the output for one terminal or file, which standard output and standard error may share.
class LineMerger {
 public:
  /// A source of text: the id that its tag is made from, and the stream that it writes to. A plain
  /// value.
  struct Writer {
    int id;
    int descriptor;

    // NOLINTNEXTLINE(modernize-use-nullptr): a false positive
    auto operator<=>(const Writer&) const = default;
  };
  using Tag = std::function<std::string(int id)>;
  using Emit = std::function<void(int descriptor, std::string_view text)>;

  /// How long a partial line waits for more. Python writes a line's text and its newline
  /// separately.
  static constexpr std::chrono::milliseconds kPartialLineDelay{100};

  LineMerger(bool is_terminal, Tag tag, Emit emit)
      : is_terminal_(is_terminal), tag_(std::move(tag)), emit_(std::move(emit)) {}

  void write(Writer writer, std::string_view text, Time time);
  /// Shows the partial lines that have waited long enough, and returns when the next is due.
  Time flush(Time time);
  /// Shows all that is waiting, and ends the last line.
  void finish();

 private:
  /// A writer's current line.
  struct Line {
    std::string shown;    // what is on display, kept to redraw it if it is short
    std::string waiting;  // what follows `shown`, and has not been written yet
    Time due = kNever;
    bool is_bar = false;        // it is a progress bar: it has had a carriage return
    bool has_returned = false;  // nothing has followed its last carriage return
  };

  void add_text(Writer writer, Line& line, std::string_view text, Time time);
  void end_line(Writer writer, Line& line);
  void show(Writer writer, Line& line);
  void put(int descriptor, std::string_view text);
  void emit_batch();

  bool is_terminal_;
  Tag tag_;
  Emit emit_;
  std::map<Writer, Line> lines_;
  std::set<std::pair<Time, Writer>> with_text_waiting_;  // by when it is due
  std::optional<Writer> open_;                           // the writer whose line the cursor is on
  bool must_redraw_ = false;  // the open line is a bar that has gone back to its start
  std::string batch_;
  int batch_descriptor_ = -1;
};

}  // namespace roundel::launcher
