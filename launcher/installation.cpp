#include "launcher/installation.hpp"

#include <fmt/format.h>

#include "common/launch_info.hpp"
#include "common/text.hpp"
#include "launcher/errors.hpp"
#include "launcher/system/process.hpp"

namespace roundel::launcher {
namespace {

/// Runs a command that prints a line of the form name=value for each fact.
Facts ask_for_facts(const Words& command, const Environment& environment) {
  const Captured answer = capture(command, environment);
  if (answer.status != 0) {
    return {{"problem", fmt::format("{} ended with status {}: {}", command[0], answer.status,
                                    split(trimmed(answer.errors), '\n').back())}};
  }
  Facts facts;
  for (const std::string_view line : split(answer.output, '\n')) {
    const std::size_t equals = line.find('=');
    if (equals != std::string_view::npos)
      facts.emplace(line.substr(0, equals), line.substr(equals + 1));
  }
  return facts;
}

}  // namespace

Words python_command(std::string_view module, const Environment& environment) {
  // pip puts this program beside the Python that it installs for, except with --user.
  const std::string python = find_program(
      "python3",
      fmt::format("{}:{}", own_path().parent_path().native(), value_of(environment, "PATH")));
  if (python.empty()) throw LaunchError("there is no python3 on the PATH");
  // The current folder is not part of the installation.
  return {python, "-c", fmt::format("import sys; del sys.path[0]; import roundel.{}", module)};
}

Facts ask_python(const Environment& environment) {
  try {
    return ask_for_facts(python_command("_installation", environment), environment);
  } catch (const LaunchError& error) {
    return {{"problem", error.what()}};
  }
}

Words doctor_command(const Facts& python) {
  Words command{own_path().replace_filename("roundel-doctor")};
  if (const auto nccl = python.find("nccl_library"); nccl != python.end()) {
    command.push_back("--nccl=" + nccl->second);
  }
  return command;
}

Facts ask_runtime(const Facts& python, const Environment& environment) {
  Words command = doctor_command(python);
  command.emplace_back("--facts");
  Facts facts = ask_for_facts(command, environment);
  if (const auto problem = facts.find("problem");
      problem != facts.end() && problem->second.find("libmpi") != std::string::npos) {
    problem->second +=
        fmt::format(". Load the module of the MPI that Roundel was built with, or install it. {}",
                    kHowToRebuild);
  }
  return facts;
}

}  // namespace roundel::launcher
