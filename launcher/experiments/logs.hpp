// Reading what a trial has printed.
#pragma once

#include <string>

namespace roundel::launcher {

/// The last mebibyte, from the start of a line. Empty if it cannot be read.
std::string read_end_of(const std::string& path);

/// The last line of a failed command's output that may name the cause.
std::string_view last_words_in(std::string_view output);

}  // namespace roundel::launcher
