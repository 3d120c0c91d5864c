// The numbers that a trial has printed.
#pragma once

#include "launcher/input/trials.hpp"

namespace roundel::launcher {

/// Finds the last number that follows each of `names`, as in "loss 0.5", "loss=0.5" or "'loss':
/// 0.5". With no names, finds each "name=number" and "name: number" on the last line that has any,
/// and is not a warning.
Pairs find_metrics(std::string_view log, const Words& names);

/// Whether the whole text is one decimal number.
bool is_number(std::string_view text);

}  // namespace roundel::launcher
