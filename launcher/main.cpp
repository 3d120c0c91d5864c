// The `roundel` command: picks the subcommand, and turns exceptions into exit statuses.
#include <fcntl.h>
#include <fmt/format.h>

#include <algorithm>
#include <csignal>

#include "common/launch_info.hpp"
#include "launcher/check_build.hpp"
#include "launcher/errors.hpp"
#include "launcher/experiments/scale.hpp"
#include "launcher/experiments/sweep.hpp"
#include "launcher/experiments/worker.hpp"
#include "launcher/input/command_line.hpp"
#include "launcher/input/help.hpp"
#include "launcher/input/script.hpp"
#include "launcher/installation.hpp"
#include "launcher/job/console.hpp"
#include "launcher/local.hpp"
#include "launcher/rank/supervisor.hpp"
#include "launcher/report.hpp"
#include "launcher/run.hpp"
#include "launcher/system/hardware.hpp"
#include "launcher/system/process.hpp"

namespace roundel::launcher {
namespace {

int reply(std::string_view text) { return write_all(STDOUT_FILENO, text) ? 0 : 1; }

int doctor(Options options, bool has_flags) {
  if (!options.command.empty())
    throw BadInput(
        "`roundel doctor` takes flags only, and no command. To start a program, use `roundel run`");
  const Environment environment = current_environment();
  const LauncherKind launcher_kind = LaunchInfo::of(environment).launcher_kind;
  if (launcher_kind != LauncherKind::kNone && launcher_kind != LauncherKind::kManual) {
    if (has_flags)
      throw BadInput(
          "`roundel doctor` takes no flags when mpirun, srun or another launcher starts it. Remove "
          "the flags, or run it without the launcher");
    const Facts python = find_gpus(environment).empty() ? Facts() : ask_python(environment);
    exec_program(doctor_command(python), environment);
  }
  options.command = {own_path(), "doctor"};
  options.tags_output = false;
  return run(std::move(options));
}

int report(const Words& arguments) {
  if (arguments.size() == 2 && (arguments[1] == "-h" || arguments[1] == "--help"))
    return reply(subcommand_help("report", {}));
  if (arguments.size() != 2)
    throw BadInput("`roundel report` takes the name of one file, as in: roundel report run.html");
  std::filesystem::path page = arguments[1];
  if (page.extension() == ".json") page.replace_extension(".html");
  return Report(page.native()).publish() ? 0 : 1;
}

int dispatch(Words arguments) {
  if (arguments.empty())
    throw BadInput(fmt::format("no subcommand was given\n\n{}", trimmed(main_help())));
  const std::string name = arguments.front();
  if (name == "-h" || name == "--help" || name == "help") return reply(main_help());
  if (name == kRankCommand || name == kSurveyCommand) return supervise_rank(name == kSurveyCommand);
  if (name == kWorkerCommand) return run_sweep_worker();
  if (name == kLocalCommand) return launch_locally({arguments.begin() + 1, arguments.end()});
  if (name == "report") return report(arguments);
  const bool lacks_subcommand = name.starts_with('-');
  const Words subcommands{"run", "scale", "sweep", "report", "doctor"};
  if (!lacks_subcommand && std::ranges::count(subcommands, name) == 0) {
    const std::string hint = suggestion(name, subcommands);
    throw BadInput(fmt::format("there is no subcommand {}{}", cited(name),
                               hint.empty()
                                   ? ". To start a job, put `run` before it, as in `roundel run "
                                     "python train.py`. `roundel --help` lists the subcommands"
                                   : hint));
  }
  if (!lacks_subcommand) arguments.erase(arguments.begin());
  Options options = parse_options(lacks_subcommand ? "run" : name, arguments);
  if (!options.reply.empty()) return reply(options.reply);
  if (options.check_build) return reply(check_build(options.json));
  if (lacks_subcommand)
    throw BadInput(
        "to start a job, put `run` before the flags, as in: roundel run -np 4 python train.py");
  if (name == "doctor") return doctor(std::move(options), !arguments.empty());
  if (options.command.empty()) {
    throw BadInput(fmt::format(
        "there is no command to run. Put it after the flags, as in: roundel {} python train.py",
        name));
  }
  options.command = with_python(options, current_environment());
  if (name == "scale") return scale(std::move(options));
  if (name == "sweep") return sweep(options);
  return run(std::move(options));
}

void reset_inherited_state() {
  std::signal(SIGCHLD, SIG_DFL);
  // A socket of ours would otherwise get the descriptor of a closed standard stream.
  for (int stream = 0; stream <= STDERR_FILENO; ++stream) {
    if (fcntl(stream, F_GETFD) < 0) open("/dev/null", O_RDWR);
  }
}

}  // namespace
}  // namespace roundel::launcher

int main(int count, char** arguments) {
  namespace launcher = roundel::launcher;
  try {
    launcher::reset_inherited_state();
    return launcher::dispatch({arguments + 1, arguments + count});
  } catch (const std::exception& error) {
    launcher::say(std::string("error: ") + error.what());
    return dynamic_cast<const launcher::BadInput*>(&error) != nullptr ? 2 : 1;
  }
}
