// The numbers that a trial has printed.
#pragma once

#include "launcher/input/trials.hpp"

namespace roundel::launcher {

/// The last number that follows each of `names`, as in "loss 0.5", "loss=0.5" or "'loss': 0.5".
/// With no names, each "name=number" and "name: number" on the last line that has any, and is no
/// warning.
Pairs find_metrics(std::string_view log, const Words& names);

/// Whether all of it is one decimal number.
bool is_number(std::string_view text);

}  // namespace roundel::launcher
