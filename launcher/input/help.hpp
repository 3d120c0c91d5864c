// The text that --help prints.
#pragma once

#include <span>
#include <string>

namespace roundel::launcher {

/// One flag's entry in the help. A plain value.
struct FlagHelp {
  std::string section;
  std::string synopsis;  // its names and its value, such as "-H, --hosts LIST"
  std::string description;
};

/// The help of `roundel` itself, which lists the subcommands.
std::string_view main_help();

/// The help of a subcommand: its purpose, examples, and then `flags` under their sections.
/// Sections are in order of first mention.
std::string subcommand_help(std::string_view subcommand, std::span<const FlagHelp> flags);

}  // namespace roundel::launcher
