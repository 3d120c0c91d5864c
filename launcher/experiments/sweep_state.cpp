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
constexpr int kStateVersion = 2;
constexpr std::size_t kMostStateMiB = 4096;

std::string state_header(int version) {
  return StateLine{{"format", kStateFormat}, {"version", version}}.dump() + '\n';
}

std::string state_line_for(const TrialRecord& entry) {
  StateLine line{{"trial", entry.number}, {"ranks", entry.ranks}, {"command", entry.trial.command}};
  try {
    static_cast<void>(line.dump());
  } catch (const StateLine::type_error&) {
    throw BadInput(cited(join_shell_words(entry.trial.command)) +
                   " is not UTF-8, which a sweep needs in order to record the command");
  }
  if (entry.attempts > 0) {
    line.update(
        {{"attempts", entry.attempts}, {"subfolder", entry.subfolder}, {"sources", entry.sources}});
  }
  if (!entry.started_from.empty()) line["started_from"] = entry.started_from;
  if (const std::optional<TrialEnd>& end = entry.end) {
    line.update({{"status", end->status}, {"seconds", end->seconds}, {"host", end->host}});
    line["metrics"] = StateLine::array();
    for (const auto& [name, value] : end->metrics)
      line["metrics"].push_back(StateLine::array({name, value}));
  }
  return line.dump(-1, ' ', false, StateLine::error_handler_t::replace) + '\n';
}

/// A trial's record after one more of its lines. In version 1, the command and the result have a
/// line each.
TrialRecord record_after(TrialRecord entry, const StateLine& line) {
  if (line.contains("command")) {
    entry = {{line.at("command"), {}},
             line.at("trial"),
             line.at("ranks"),
             line.value("attempts", 0),
             line.value("subfolder", ""),
             line.value("sources", Sources()),
             line.value("started_from", Words())};
  }
  if (line.contains("status"))
    entry.end = {line.at("status"), line.at("seconds"), line.at("host"), line.at("metrics")};
  return entry;
}

}  // namespace

SweepState::SweepState(std::filesystem::path folder, bool is_read_only)
    : folder_(std::move(folder)) {
  std::error_code error;
  const bool is_new = !exists(path_, error);
  if (error) throw BadInput(fmt::format("cannot read {}: {}", path_.native(), error.message()));
  if (is_new && is_directory(folder_, error) && !is_empty(folder_, error)) {
    throw BadInput(
        fmt::format("{} is not empty, and does not hold a sweep; name another folder with --dir",
                    folder_.native()));
  }
  if (is_new && is_read_only) return;
  if (!is_read_only) open_and_lock();
  const std::string text = read_text_file(path_, "sweep's state", kMostStateMiB);
  size_ = text.size();
  is_mid_line_ = !text.empty() && !text.ends_with('\n');
  const bool has_header = read(text);
  if (is_read_only) return;
  if (!has_header) append(state_header(kStateVersion));
  // Version 1 is a subset of version 2, so only the header changes, and its length stays the same.
  if (text.starts_with(state_header(1)) &&
      !(std::fstream(path_) << state_header(kStateVersion) << std::flush)) {
    fail_to_write();
  }
  create_directory(folder_ / "logs", error);
}

void SweepState::open_and_lock() {
  std::error_code error;
  create_directories(folder_, error);
  file_ = Descriptor(open(path_.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666));
  if (!file_.is_open()) {
    throw BadInput(fmt::format("cannot write {}: {}", path_.native(),
                               error ? error.message() : error_text(errno)));
  }
  // Some file systems have no locks. There, append() notices a second sweep.
  if (flock(file_.get(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
    throw BadInput(fmt::format(
        "another sweep is running in {}; wait for it to end, or name another folder with --dir",
        folder_.native()));
  }
}

bool SweepState::read(std::string_view text) {
  bool has_header = false;
  const auto take = [&](const StateLine& line) {
    if (line.contains("format") && line.at("format") == kStateFormat) {
      if (line.at("version").get<int>() > kStateVersion)
        throw BadInput(fmt::format(
            "{} is from a newer Roundel; upgrade Roundel, or name another folder with --dir",
            path_.native()));
      has_header = true;
      return;
    }
    const int number = line.at("trial");
    records_[number] = record_after(records_[number], line);
  };
  int count = 0;
  for (const std::string_view line : split(text, '\n')) {
    ++count;
    bool is_damaged = line.find('\0') != std::string_view::npos;
    // A crash can leave a run of zeros, with a whole record on either side of it.
    for (const std::string_view piece : split(line, '\0')) {
      try {
        if (!trimmed(piece).empty()) take(StateLine::parse(piece));
      } catch (const StateLine::exception&) {
        is_damaged = true;
      }
    }
    if (is_damaged) damaged_lines_.push_back(count);
  }
  if (!has_header && records_.empty() && count > 1) {
    throw BadInput(fmt::format("{} is not a sweep's state file; name another folder with --dir",
                               path_.native()));
  }
  return has_header;
}

void SweepState::record(std::span<const TrialRecord> entries) {
  std::string lines;
  for (const TrialRecord& entry : entries) lines += state_line_for(entry);
  append(std::move(lines));
}

void SweepState::sync() {
  if (fdatasync(file_.get()) != 0) fail_to_write();
}

std::filesystem::path SweepState::log_of(const TrialRecord& entry) const {
  return folder_ / "logs" / fmt::format("{:04}.log", entry.number);
}

void SweepState::append(std::string lines) {
  if (!file_.is_open() || lines.empty()) return;
  std::error_code absent;
  if (file_size(path_, absent) != size_) {
    throw LaunchError(fmt::format(
        "another sweep or program has changed {}; give each sweep its own --dir", path_.native()));
  }
  if (is_mid_line_) lines.insert(0, "\n");
  is_mid_line_ = !write_all(file_.get(), lines);
  // This is the end of what was written, even if that was only a part. It leaves errno alone.
  size_ = std::max<std::uintmax_t>(size_, lseek(file_.get(), 0, SEEK_CUR));
  if (is_mid_line_) fail_to_write();
}

void SweepState::fail_to_write() const {
  throw LaunchError(fmt::format("cannot write {}: {}", path_.native(), error_text(errno)));
}

}  // namespace roundel::launcher
