#include "launcher/input/help.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "common/text.hpp"

namespace roundel::launcher {
namespace {

constexpr std::size_t kHelpWidth = 80;
constexpr std::size_t kDescriptionColumn = 26;

constexpr std::string_view kMainHelp = R"(Usage: roundel SUBCOMMAND [FLAGS] [COMMAND...]

Roundel trains one model on many GPUs or CPUs. For example:
  roundel run -np 4 python train.py

Subcommands:
  run                     Start a job, by default with one rank for each GPU
  doctor                  Check the installation and the hosts with a test job
  scale                   Time a script at several job sizes, and recommend one
  sweep                   Run many independent trials, by default one per GPU
  report                  Build the report of a job that was killed

Flags:
  -cb, --check-build      List the frameworks and libraries that are available
  --json                  With --check-build, print the list as JSON
  -v, --version           Print Roundel's version
  -h, --help              Print this help

Each subcommand has its own help, such as `roundel run --help`.
)";

constexpr std::string_view kRunHelp = R"(Usage: roundel run [FLAGS] COMMAND...

Start a training job: several copies of COMMAND, called ranks, that work
together. By default there is one rank for each GPU of this host or, inside a
Slurm, LSF or PBS job, of all the allocated hosts. Roundel's flags go before
COMMAND, and the command's own arguments go after it.

Examples:
  roundel run python train.py               One rank for each GPU
  roundel run -np 4 train.py --epochs 10    Four ranks
  roundel run -H a:4,b:4 python train.py    Four ranks on each of hosts a and b
)";

constexpr std::string_view kDoctorHelp = R"(Usage: roundel doctor [FLAGS]

Start a short test job that shows each rank's host, cores and GPU, checks and
times an allreduce, and lists any problems with their fixes. It takes the flags
of `roundel run`, so give it those of the job that you want to check.

Examples:
  roundel doctor                    Check the job that `roundel run` would start
  roundel doctor -H a:4,b:4         Check a job on hosts a and b
  srun --mpi=pmix roundel doctor    Check your own srun or mpirun command line
)";

constexpr std::string_view kScaleHelp = R"(Usage: roundel scale [FLAGS] COMMAND...

Run a few training steps of COMMAND with each number of ranks, and with each
value given to --vary. Then plot the timings and recommend one combination.

Examples:
  roundel scale python train.py
  roundel scale -np 1,4,8 --vary batch-size=32,128 python train.py
)";

constexpr std::string_view kSweepHelp = R"(Usage: roundel sweep [FLAGS] COMMAND...

Run COMMAND once for each set of arguments, and collect the results in a table.
These runs, called trials, are independent. By default one runs on each GPU, or
on each core if there is no GPU. To resume a sweep that was interrupted, repeat
its command.

Examples:
  roundel sweep --vary lr=0.1,0.01 --vary depth=2,4 python train.py
  roundel sweep --file trials.txt --metric loss python train.py
)";

constexpr std::string_view kReportHelp = R"(Usage: roundel report FILE.html

Build the page FILE.html from the timings in FILE.json. A job that is started
with `roundel run --report FILE.html` saves its timings as it runs, and builds
the page when it ends. Use this command if the job was killed before that.

Example:
  roundel report run.html

Flags:
  -h, --help              Print this help
)";

constexpr std::string_view kIgnoredFlagsHelp = R"(
All other flags of horovodrun, and torchrun's rendezvous and logging flags, are
accepted. They have no effect, and Roundel prints a note that says so.
)";

std::string_view introduction_to(std::string_view subcommand) {
  if (subcommand == "doctor") return kDoctorHelp;
  if (subcommand == "scale") return kScaleHelp;
  if (subcommand == "sweep") return kSweepHelp;
  return subcommand == "report" ? kReportHelp : kRunHelp;
}

/// The synopsis, with the description wrapped in a column to its right. After a long synopsis, the
/// description starts on the next line.
std::string help_entry(const FlagHelp& flag) {
  std::string text;
  std::string line = "  " + flag.synopsis;
  const auto end_line = [&] {
    text += line + '\n';
    line.clear();
  };
  if (line.size() + 2 > kDescriptionColumn) end_line();
  for (const std::string_view word : words_of(flag.description)) {
    if (line.size() + 1 + word.size() > kHelpWidth) end_line();
    line.resize(std::max(line.size() + 1, kDescriptionColumn), ' ');
    line += word;
  }
  end_line();
  return text;
}

}  // namespace

std::string_view main_help() { return kMainHelp; }

std::string subcommand_help(std::string_view subcommand, std::span<const FlagHelp> flags) {
  std::string text(introduction_to(subcommand));
  for (auto first = flags.begin(); first != flags.end(); ++first) {
    if (std::ranges::find(flags, first->section, &FlagHelp::section) != first) continue;
    text += fmt::format("\n{}:\n", first->section);
    for (const FlagHelp& flag : flags) {
      if (flag.section == first->section) text += help_entry(flag);
    }
  }
  if (subcommand == "run") text += kIgnoredFlagsHelp;
  return text;
}

}  // namespace roundel::launcher
