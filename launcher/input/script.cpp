#include "launcher/input/script.hpp"

#include <fstream>

#include "launcher/installation.hpp"
#include "launcher/system/process.hpp"

namespace roundel::launcher {
namespace {

bool runs_by_itself(const std::string& script) {
  std::string first_line;
  std::getline(std::ifstream(script), first_line);
  return access(script.c_str(), X_OK) == 0 && first_line.starts_with("#!");
}

}  // namespace

Words with_python(const Options& options, const Environment& environment) {
  Words command = options.command;
  if (options.is_module) {
    command.insert(command.begin(), {own_python(environment), "-m"});
    return command;
  }
  std::string& script = command.front();
  if (options.has_no_python || !script.ends_with(".py")) return command;
  const bool has_folder = script.find('/') != std::string::npos;
  const std::string found =
      has_folder ? script : find_program(script, value_of(environment, "PATH"));
  if (runs_by_itself(found)) return command;
  if (!found.empty() && access(script.c_str(), F_OK) != 0) script = found;
  command.insert(command.begin(), own_python(environment));
  return command;
}

}  // namespace roundel::launcher
