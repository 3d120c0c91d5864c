#include "launcher/experiments/journal.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/file.h>

#include <fstream>
#include <nlohmann/json.hpp>

#include "common/text.hpp"
#include "launcher/errors.hpp"
#include "launcher/input/text_file.hpp"

namespace roundel::launcher {
namespace {

using JournalLine = nlohmann::ordered_json;

constexpr std::string_view kJournalFormat = "roundel-sweep";

}  // namespace

Journal::Journal(std::filesystem::path folder, bool is_read_only) : folder_(std::move(folder)) {
  std::error_code error;
  const bool is_new = !exists(path_, error);
  if (is_new && is_directory(folder_, error) && !is_empty(folder_, error)) {
    throw BadInput(fmt::format("{} has files, but no sweep's; name another folder with --dir",
                               folder_.native()));
  }
  if (!is_read_only) {
    create_directories(folder_, error);
    file_ = Descriptor(open(path_.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666));
    if (!file_.is_open()) {
      throw BadInput(fmt::format("cannot write {}: {}", path_.native(),
                                 error ? error.message() : error_text(errno)));
    }
    // Some file systems have no locks.
    if (flock(file_.get(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
      throw BadInput(fmt::format(
          "another sweep is running in {}; --dir gives this one its own folder", folder_.native()));
    }
    create_directory(folder_ / "logs", error);
  }
  std::string text;
  std::getline(std::ifstream(path_, std::ios::binary), text, '\0');  // a crash may leave zeros
  text.erase(text.rfind('\n') + 1);
  read(text);
  if (!is_read_only) checked(ftruncate(file_.get(), std::ssize(text)), "ftruncate");
  if (text.empty())
    append(JournalLine{{"format", kJournalFormat}, {"version", kVersion}}.dump() + '\n');
}

void Journal::read(const std::string& text) {
  int count = 0;
  for (const std::string_view line_text : split(text, '\n')) {
    ++count;
    if (trimmed(line_text).empty()) continue;
    try {
      const JournalLine line = JournalLine::parse(line_text);
      if (count == 1) {
        if (line.at("format") == kJournalFormat && line.at("version") == kVersion) continue;
        throw BadInput(fmt::format("{} is from a newer Roundel", path_.native()));
      }
      const int number = line.at("trial");
      last_number_ = std::max(last_number_, number);
      if (line.contains("command")) {
        numbers_.emplace(std::pair(line.at("command").get<Words>(), line.at("ranks").get<int>()),
                         number);
      } else {
        ends_[number] = {line.at("status"), line.at("seconds"), line.at("host"),
                         line.at("metrics")};
      }
    } catch (const JournalLine::exception&) {
      throw BadInput(fmt::format("{}:{}: this line is damaged. Remove it, and its trial runs again",
                                 path_.native(), count));
    }
  }
}

std::vector<Entry> Journal::enrol(std::vector<Trial> trials, int ranks) {
  std::vector<Entry> entries;
  std::string lines;
  for (Trial& trial : trials) {
    Entry& entry = entries.emplace_back(Entry{std::move(trial)});
    const Words& command = entry.trial.command;
    if (const auto [known, end] = numbers_.equal_range({command, ranks}); known != end) {
      entry.number = numbers_.extract(known).mapped();  // a repeat of the line is another trial
      if (ends_.contains(entry.number)) entry.end = ends_[entry.number];
      continue;
    }
    entry.number = ++last_number_;
    try {
      lines += JournalLine{{"trial", entry.number}, {"ranks", ranks}, {"command", command}}.dump() +
               '\n';
    } catch (const JournalLine::type_error&) {
      throw BadInput(cited(join_shell_words(command)) + " is not UTF-8");
    }
  }
  append(lines);
  return entries;
}

std::size_t Journal::count_ended_but_not_enrolled() const {
  return static_cast<std::size_t>(std::ranges::count_if(
      numbers_, [this](const auto& known) { return ends_.contains(known.second); }));
}

void Journal::record(const Entry& entry) {
  const auto& [status, seconds, host, metrics] = entry.end.value();
  JournalLine line{
      {"trial", entry.number}, {"status", status}, {"seconds", seconds}, {"host", host}};
  line["metrics"] = JournalLine::array();
  for (const auto& [name, value] : metrics)
    line["metrics"].push_back(JournalLine::array({name, value}));
  append(line.dump(-1, ' ', false, JournalLine::error_handler_t::replace) + '\n');
}

std::filesystem::path Journal::log_of(const Entry& entry) const {
  return folder_ / "logs" / fmt::format("{:04}.log", entry.number);
}

void Journal::append(const std::string& lines) {
  if (!file_.is_open() || write_all(file_.get(), lines)) return;
  throw LaunchError(fmt::format("cannot write {}: {}", path_.native(), error_text(errno)));
}

}  // namespace roundel::launcher
