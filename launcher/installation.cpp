#include "launcher/installation.hpp"

#include <fmt/format.h>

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

// pip puts this program beside the Python that it installs for, except with --user.
std::string find_python(const Environment& environment) {
  return find_program("python3", fmt::format("{}:{}", own_path().parent_path().native(),
                                             value_of(environment, "PATH")));
}

}  // namespace

std::string own_python(const Environment& environment) {
  std::string python = find_python(environment);
  if (python.empty())
    throw LaunchError(
        "there is no python3 on the PATH; activate the environment that Roundel is installed in");
  return python;
}

Words python_command(std::string_view module, const Environment& environment) {
  // The current folder is not part of the installation.
  return {own_python(environment), "-c",
          fmt::format("import sys; del sys.path[0]; import roundel.{}", module)};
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
  return ask_for_facts(command, environment);
}

Facts ask_about_mpi(const Environment& environment) {
  return ask_for_facts({doctor_command({}).front(), "--mpi-facts"}, environment);
}

bool may_call_mpi(const Words& command, const Environment& environment) {
  if (command.empty()) return true;
  std::string python = command[0];
  if (command[0] == own_path()) {
    // The doctor is started as a script of this installation would be.
    if (command.back() != "doctor") return false;
    python = find_python(environment);
  }
  const std::string name = std::filesystem::path(python).filename();
  if (!name.starts_with("python") || name.find_first_not_of("0123456789.t", 6) != std::string::npos)
    return true;
  const char* const question = "import importlib.util as u; print(u.find_spec('mpi4py'), end='')";
  return capture({python, "-c", question}, environment).output != "None";
}

}  // namespace roundel::launcher
