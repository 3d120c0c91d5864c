#include "launcher/experiments/scale.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/prctl.h>

#include <csignal>
#include <fstream>
#include <nlohmann/json.hpp>

#include "common/text.hpp"
#include "launcher/errors.hpp"
#include "launcher/experiments/logs.hpp"
#include "launcher/experiments/results.hpp"
#include "launcher/job/console.hpp"
#include "launcher/report.hpp"
#include "launcher/run.hpp"
#include "launcher/runner.hpp"

namespace roundel::launcher {
namespace {

using Json = nlohmann::json;

constexpr std::size_t kMostSettings = 1000;
constexpr double kLeastSeconds = 1;

std::vector<int> rank_counts_of(Options options) {
  std::vector<int> counts = options.experiments.rank_counts;
  if (!counts.empty()) options.ranks = counts.back();
  const int most = count_ranks(Runner(options).layout().shares);  // which refuses too many
  if (!counts.empty()) return counts;
  for (int count = 1; count < most; count *= 2) counts.push_back(count);
  counts.push_back(most);
  return counts;
}

/// The report's JSON, or null if none has been written yet.
Json data_of(const Report& report) {
  if (!report.is_fresh()) return {};
  Json data = Json::parse(std::ifstream(report.files().data), nullptr, false);
  return data.is_discarded() ? Json() : data;
}

double sum_of(const Json& numbers) {
  double sum = 0;
  for (const Json& number : numbers) sum += number.get<double>();
  return sum;
}

bool has_enough(const Json& data, int steps, double least_seconds) {
  if (data.is_null() || data.at("ranks").size() != data.at("size")) return false;
  return std::ranges::all_of(data.at("ranks"), [&](const Json& rank) {
    double seconds = 0;
    for (const Json& phase : rank.at("rows").at("seconds")) seconds += sum_of(phase);
    return sum_of(rank.at("rows").at("steps")) >= steps && seconds >= least_seconds;
  });
}

/// Forks a process that does what `roundel run` would, with its output in the file `log`.
pid_t start_job(Options job, const std::string& log) {
  const Descriptor file = create_log(log);
  if (const pid_t child = checked(fork(), "fork"); child != 0) return child;
  prctl(PR_SET_PDEATHSIG, SIGTERM);
  dup2(open("/dev/null", O_RDONLY | O_CLOEXEC), STDIN_FILENO);
  for (const int stream : {STDOUT_FILENO, STDERR_FILENO}) dup2(file.get(), stream);
  try {
    _exit(Runner(std::move(job)).run().status);
  } catch (const std::exception& error) {
    say(fmt::format("error: {}", error.what()));
    _exit(1);
  }
}

/// Runs the settings one after another, and collects their reports into one.
class Scale {
 public:
  explicit Scale(Options options)
      : options_(std::move(options)),
        report_(options_.report.empty() ? "scale.html" : options_.report),
        logs_(report_.files().page.stem().native() + "-logs"),
        trials_(list_trials(options_.command, {{}}, options_.experiments.grid)),
        counts_(rank_counts_of(options_)) {
    if (total() > kMostSettings) {
      throw BadInput(
          fmt::format("-np and --vary give {} combinations, and the limit is {}; list fewer values",
                      total(), kMostSettings));
    }
  }

  int run() && {
    std::vector<int> numbers = signals_to_end();
    numbers.push_back(SIGCHLD);
    Signals signals(numbers);
    for (const int ranks : counts_) {
      for (const Trial& trial : trials_) {
        if (stopped_by_ == 0) try_setting(ranks, trial, signals);
      }
    }
    if (options_.dry_run) return 0;
    const bool is_published = !settings_.empty() && report_.publish();
    const int status = is_published && has_measured_ && !has_failed_ ? 0 : 1;
    return exit_status_after(stopped_by_, stopped_by_ == 0 ? status : 128 + stopped_by_);
  }

 private:
  [[nodiscard]] std::size_t total() const { return counts_.size() * trials_.size(); }

  void try_setting(int ranks, const Trial& trial, Signals& signals) {
    const std::string number = std::to_string(++begun_);
    Options job = options_;
    job.ranks = ranks;
    job.command = trial.command;
    fill_in(job.command, "trial", number);
    if (options_.dry_run) {
      write_all(STDOUT_FILENO, fmt::format("-np {} {}\n", ranks, join_shell_words(job.command)));
      return;
    }
    say(fmt::format("[{}/{}] -np {} {}", number, total(), ranks, as_text(trial.parameters)));
    const std::filesystem::path folder = report_.files().page.parent_path() / logs_;
    create_directory(folder);
    const std::string log = folder / (number + ".log");
    const Report report((folder / (number + ".html")).native());
    report.ask_ranks_for_it(job);
    job.grace_seconds = 0;  // the job must save no checkpoint for the next one to resume from

    std::string outcome = measure(start_job(std::move(job), log), report, signals);
    if (stopped_by_ != 0) return;
    const std::string output = read_end_of(log);
    if (outcome == "failed" && tells_of_no_memory(output)) {
      outcome = "out of memory";
      say(fmt::format("{}; see {}", outcome, log));
    } else if (outcome == "no steps") {
      say(fmt::format(
          "no steps: the program ended before Roundel had timed a training step; see {}", log));
    } else if (outcome == "timed out") {
      say(fmt::format(
          "timed out: no training step was timed within {} s. Raise --timeout, or see {}",
          options_.experiments.timeout_seconds, log));
    } else if (outcome == "failed") {
      say(fmt::format("{}: {}; see {}", outcome, cited(error_line_in(output)), log));
    }
    has_measured_ = has_measured_ || outcome == "measured";
    has_failed_ = has_failed_ || (outcome != "measured" && outcome != "out of memory");
    Json parameters = Json::array();
    for (const auto& [name, value] : trial.parameters)
      parameters.push_back(Json::array({name, value}));
    settings_.push_back({{"ranks", ranks},
                         {"parameters", parameters},
                         {"outcome", outcome},
                         {"log", (logs_ / (number + ".log")).native()},
                         {"report", data_of(report)}});
    save();
  }

  std::string measure(pid_t job, const Report& report, Signals& signals) {
    using namespace std::chrono_literals;
    const Experiments& scale = options_.experiments;
    const Time deadline = now() + std::chrono::seconds(scale.timeout_seconds);
    bool is_ending = false;
    std::optional<Exit> exit;
    while (!(exit = reap_only(job))) {
      Poll poll;
      poll.on(signals.descriptor(), [&] {
        if (const int number = signals.take().value_or(SIGCHLD); number != SIGCHLD)
          stopped_by_ = number;
      });
      poll.wait_until(now() + 250ms);
      if (is_ending) continue;
      is_ending = stopped_by_ != 0 || now() >= deadline ||
                  has_enough(data_of(report), scale.steps, kLeastSeconds);
      if (is_ending) kill(job, SIGTERM);
    }
    if (!is_ending && exit->status() != 0) return "failed";
    if (has_enough(data_of(report), 1, 0)) return "measured";
    return is_ending ? "timed out" : "no steps";
  }

  void save() const {
    const auto text_of = [](const Json& json) {
      return json.dump(-1, ' ', false, Json::error_handler_t::replace);
    };
    const std::filesystem::path& path = report_.files().data;
    if (replace_file(path, fmt::format(R"({}scale", "version": 1, "command": {}, "settings": {}}})",
                                       ReportFiles::kOpening, text_of(options_.command),
                                       text_of(settings_)))) {
      return;
    }
    throw LaunchError(fmt::format("cannot write {}: {}", path.native(), error_text(errno)));
  }

  Options options_;
  Report report_;
  std::filesystem::path logs_;  // beside the page
  std::vector<Trial> trials_;
  std::vector<int> counts_;
  Json settings_ = Json::array();
  std::size_t begun_ = 0;
  int stopped_by_ = 0;
  bool has_measured_ = false;
  bool has_failed_ = false;
};

}  // namespace

bool tells_of_no_memory(std::string_view log) {
  // The messages of PyTorch and this launcher, of Python, NumPy and C++, and of TensorFlow and JAX.
  constexpr std::array<std::string_view, 9> kSigns{
      "out of memory",      "can't allocate memory", "cannot allocate memory",
      "alloc_failed",       "memoryerror",           "bad_alloc",
      "resource_exhausted", "resourceexhausted",     "oom-kill"};
  const std::string text = lower_case(log);
  return std::ranges::any_of(kSigns,
                             [&](auto sign) { return text.find(sign) != std::string::npos; });
}

int scale(Options options) { return Scale(std::move(options)).run(); }

}  // namespace roundel::launcher
