// Reading what a trial has printed.
#pragma once

#include <string>

namespace roundel::launcher {

/// The last mebibyte of a file, from the start of a line. Empty if the file cannot be read.
std::string read_end_of(const std::string& path);

/// The last line of a failed command's output that may name the cause.
std::string_view error_line_in(std::string_view output);

}  // namespace roundel::launcher
