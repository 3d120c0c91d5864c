// Rewrites a command line into the form that CLI11 parses. horovodrun's flags follow Python's
// argparse, which accepts more spellings than CLI11 does.
#pragma once

#include <array>

#include "launcher/input/words.hpp"

namespace roundel::launcher {

/// horovodrun's long flags that have a single dash, which CLI11 cannot declare, and the full name
/// of each.
inline constexpr std::array<std::pair<std::string_view, std::string_view>, 4> kSingleDashAliases{{
    {"-np", "--num-proc"},
    {"-hostfile", "--hostfile"},
    {"-prefix-timestamp", "--prefix-output-with-timestamp"},
    {"-cb", "--check-build"},
}};

/// The names of one flag, and how many values it takes. A plain value.
struct FlagSpelling {
  Words names;  // with their dashes
  int values = 0;
  bool has_abbreviations = true;
};

/// A command line, split into Roundel's flags and the user's command. A plain value.
struct CommandLine {
  Words flags;  // each by a full name, and followed by its values
  Words command;
};

/// Resolves -np and its like, unambiguous prefixes and --flag=value, and finds where the command
/// starts. Throws BadInput.
CommandLine respell(const Words& arguments, std::span<const FlagSpelling> flags);

}  // namespace roundel::launcher
