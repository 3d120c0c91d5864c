// horovodrun's flags follow Python's argparse, which allows more than CLI11 does.
#pragma once

#include "launcher/input/words.hpp"

namespace roundel::launcher {

/// A plain value.
struct FlagSpelling {
  Words names;  // with their dashes
  int values = 0;
};

/// A plain value.
struct CommandLine {
  Words flags;  // each by a full name, and followed by its values
  Words command;
};

/// Resolves -np and its like, unambiguous prefixes and --flag=value, and finds where the command
/// starts. Throws BadInput.
CommandLine respell(const Words& arguments, std::span<const FlagSpelling> flags);

}  // namespace roundel::launcher
