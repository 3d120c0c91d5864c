// Merges many writers' text into whole, tagged lines, and keeps their progress bars in place.
#pragma once

#include <map>
#include <set>

#include "launcher/system/descriptor.hpp"

namespace roundel::launcher {

/// One terminal or file, which standard output and standard error may share.
class Screen {
 public:
  /// A plain value.
  struct Writer {
    int id;
    int descriptor;

    auto operator<=>(const Writer&) const =
        default;  // NOLINT(modernize-use-nullptr): there is none
  };
  using Tag = std::function<std::string(int id)>;
  using Emit = std::function<void(int descriptor, std::string_view text)>;

  /// Python writes a line's text and its end separately, so half a line waits this long for more.
  static constexpr std::chrono::milliseconds kPatience{100};

  Screen(bool is_terminal, Tag tag, Emit emit)
      : is_terminal_(is_terminal), tag_(std::move(tag)), emit_(std::move(emit)) {}

  void write(Writer writer, std::string_view text, Time time);
  /// Shows the half lines that have waited long enough, and says when the next will have.
  Time flush(Time time);
  /// Shows all, and ends the last line.
  void finish();

 private:
  struct Line {
    std::string shown;    // kept to draw it again, if it is short
    std::string waiting;  // what follows that
    Time due = kNever;
    bool is_bar = false;        // it has had a carriage return
    bool has_returned = false;  // and nothing since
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
  std::set<Writer> with_text_waiting_;
  std::optional<Writer> open_;  // whose line the cursor is on
  bool must_redraw_ = false;    // the open line is a bar that has gone back to its start
  std::string batch_;
  int batch_descriptor_ = -1;
};

}  // namespace roundel::launcher
