// Parses the file of `roundel sweep --file`, which has one trial's arguments on each line.
//
// Lines are split as a shell would split them. Where that would silently change a value, as by
// dropping the backslashes of a Windows path or the quotes in JSON, the line is refused.
#pragma once

#include "launcher/input/words.hpp"

namespace roundel::launcher {

/// Returns the words of each line that has any. Throws BadInput, citing `source` and the line.
std::vector<Words> parse_trial_file(std::string_view text, std::string_view source);

}  // namespace roundel::launcher
