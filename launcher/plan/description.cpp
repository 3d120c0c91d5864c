#include "launcher/plan/description.hpp"

#include <fmt/format.h>

#include "common/text.hpp"

namespace roundel::launcher {
namespace {

std::string assignment(const Environment::value_type& variable) {
  return variable.first + "=" + join_shell_words({&variable.second, 1}) + " ";
}

}  // namespace

std::string describe_plan(const Driver& driver, const Options& options, const Shares& shares,
                          const Command& command, std::string_view file_path) {
  std::string text =
      fmt::format("{} on {}, started by {}{}\n", counted(count_ranks(shares), "rank"),
                  counted(shares.size(), "host"), driver.name(),
                  driver.version.empty() ? "" : " of " + driver.version);
  int first = 0;
  for (const Share& share : shares) {
    text += share.ranks == 1
                ? fmt::format("  {}: rank {}", share.host, first)
                : fmt::format("  {}: ranks {}-{}", share.host, first, first + share.ranks - 1);
    text += options.gpus.empty() ? "\n" : fmt::format(", GPUs {}\n", ranges_text(options.gpus));
    first += share.ranks;
  }

  text += "Command:\n  ";
  if (!command.unset.empty()) text += "env ";
  for (const std::string& name : command.unset) text += fmt::format("-u {} ", name);
  for (const auto& variable : command.set) text += assignment(variable);
  text += join_shell_words(command.arguments) + "\n";
  if (!command.file.empty()) {
    text += fmt::format("{} holds:\n", file_path);
    for (const auto line : split(trimmed(command.file), '\n')) text += fmt::format("  {}\n", line);
  }
  if (options.command.empty()) return text;
  text += "Each rank runs:\n  ";
  for (const auto& variable : options.variables) text += assignment(variable);
  return text + join_shell_words(options.command) + "\n";
}

}  // namespace roundel::launcher
