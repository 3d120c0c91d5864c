#include "launcher/job/line_merger.hpp"

namespace roundel::launcher {
namespace {

constexpr std::size_t kMostWaiting = 1 << 20;
constexpr std::size_t kLongestBar = 4096;
constexpr std::string_view kClearLine = "\r\x1b[K";

}  // namespace

void LineMerger::write(Writer writer, std::string_view text, Time time) {
  Line& line = lines_[writer];
  while (!text.empty()) {
    const std::size_t end = text.find_first_of("\r\n");
    add_text(writer, line, text.substr(0, end), time);
    if (end == std::string_view::npos) break;
    if (text[end] == '\n') {
      end_line(writer, line);
    } else {
      line.has_returned = true;  // it may yet prove to be half of CR LF
    }
    text.remove_prefix(end + 1);
  }
  emit_batch();
}

void LineMerger::add_text(Writer writer, Line& line, std::string_view text, Time time) {
  if (text.empty()) return;
  if (line.has_returned) {
    line.is_bar = true;
    if (!line.waiting.empty()) show(writer, line);
    line.shown.clear();
    line.has_returned = false;
    must_redraw_ = must_redraw_ || open_ == writer;
  }
  if (line.waiting.empty()) {
    line.due = time + kPartialLineDelay;
    with_text_waiting_.emplace(line.due, writer);
  }
  line.waiting += text;
  if (line.waiting.size() > kMostWaiting) show(writer, line);
}

void LineMerger::end_line(Writer writer, Line& line) {
  const std::optional<Writer> displaced = open_ != writer ? open_ : std::nullopt;
  // If another writer's text has already ended this line, it needs no second newline. A progress
  // bar is always drawn again, since it may have been overwritten.
  if (open_ == writer || !line.waiting.empty() || line.shown.empty() || line.is_bar) {
    show(writer, line);
    put(writer.descriptor, "\n");
    open_.reset();
  }
  line = {};
  if (displaced && !open_ && is_terminal_ && lines_[*displaced].is_bar) {
    show(*displaced, lines_[*displaced]);
  }
}

void LineMerger::show(Writer writer, Line& line) {
  if (open_ != writer || must_redraw_) {
    const bool is_over_bar = open_ && lines_[*open_].is_bar;
    if (open_ == writer) {
      put(writer.descriptor, "\r");
    } else if (is_over_bar && (is_terminal_ || line.is_bar)) {
      put(open_->descriptor, is_terminal_ ? kClearLine : "\r");
    } else if (open_) {
      put(open_->descriptor, "\n");
    }
    put(writer.descriptor, tag_(writer.id));
    if (line.is_bar) put(writer.descriptor, line.shown);
  }
  put(writer.descriptor, line.waiting);
  if (line.shown.size() < kLongestBar) line.shown += line.waiting.substr(0, kLongestBar);
  line.waiting.clear();
  with_text_waiting_.erase({line.due, writer});
  open_ = writer;
  must_redraw_ = false;
}

Time LineMerger::flush(Time time) {
  std::set<Writer> due;
  for (const auto& [due_at, writer] : with_text_waiting_) {
    if (due_at > time) break;
    due.insert(writer);
  }
  for (const Writer writer : due) {
    Line& line = lines_[writer];
    line.is_bar = line.is_bar || line.has_returned;
    show(writer, line);
  }
  emit_batch();
  return with_text_waiting_.empty() ? kNever : with_text_waiting_.begin()->first;
}

void LineMerger::finish() {
  flush(kNever);
  if (open_) put(open_->descriptor, "\n");
  emit_batch();
  open_.reset();
  lines_.clear();
}

void LineMerger::put(int descriptor, std::string_view text) {
  if (descriptor != batch_descriptor_) emit_batch();
  batch_descriptor_ = descriptor;
  batch_ += text;
}

void LineMerger::emit_batch() {
  if (!batch_.empty()) emit_(batch_descriptor_, batch_);
  batch_.clear();
}

}  // namespace roundel::launcher
