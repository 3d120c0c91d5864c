#include "launcher/experiments/sweep_state.hpp"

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

using StateLine = nlohmann::ordered_json;

constexpr std::string_view kStateFormat = "roundel-sweep";

}  // namespace

SweepState::SweepState(std::filesystem::path folder, bool is_read_only)
    : folder_(std::move(folder)) {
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
    append(StateLine{{"format", kStateFormat}, {"version", kVersion}}.dump() + '\n');
}

void SweepState::read(const std::string& text) {
  int count = 0;
  for (const std::string_view line_text : split(text, '\n')) {
    ++count;
    if (trimmed(line_text).empty()) continue;
    try {
      const StateLine line = StateLine::parse(line_text);
      if (count == 1) {
        if (line.at("format") == kStateFormat && line.at("version") == kVersion) continue;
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
    } catch (const StateLine::exception&) {
      throw BadInput(fmt::format("{}:{}: this line is damaged. Remove it, and its trial runs again",
                                 path_.native(), count));
    }
  }
}

std::vector<TrialRecord> SweepState::register_trials(std::vector<Trial> trials, int ranks) {
  std::vector<TrialRecord> entries;
  std::string lines;
  for (Trial& trial : trials) {
    TrialRecord& entry = entries.emplace_back(TrialRecord{std::move(trial)});
    const Words& command = entry.trial.command;
    if (const auto [known, end] = numbers_.equal_range({command, ranks}); known != end) {
      entry.number = numbers_.extract(known).mapped();  // a repeat of the line is another trial
      if (ends_.contains(entry.number)) entry.end = ends_[entry.number];
      continue;
    }
    entry.number = ++last_number_;
    try {
      lines +=
          StateLine{{"trial", entry.number}, {"ranks", ranks}, {"command", command}}.dump() + '\n';
    } catch (const StateLine::type_error&) {
      throw BadInput(cited(join_shell_words(command)) + " is not UTF-8");
    }
  }
  append(lines);
  return entries;
}

std::size_t SweepState::count_ended_but_unlisted() const {
  return static_cast<std::size_t>(std::ranges::count_if(
      numbers_, [this](const auto& known) { return ends_.contains(known.second); }));
}

void SweepState::record(const TrialRecord& entry) {
  const auto& [status, seconds, host, metrics] = entry.end.value();
  StateLine line{{"trial", entry.number}, {"status", status}, {"seconds", seconds}, {"host", host}};
  line["metrics"] = StateLine::array();
  for (const auto& [name, value] : metrics)
    line["metrics"].push_back(StateLine::array({name, value}));
  append(line.dump(-1, ' ', false, StateLine::error_handler_t::replace) + '\n');
}

std::filesystem::path SweepState::log_of(const TrialRecord& entry) const {
  return folder_ / "logs" / fmt::format("{:04}.log", entry.number);
}

void SweepState::append(const std::string& lines) {
  if (!file_.is_open() || write_all(file_.get(), lines)) return;
  throw LaunchError(fmt::format("cannot write {}: {}", path_.native(), error_text(errno)));
}

}  // namespace roundel::launcher
