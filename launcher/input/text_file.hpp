#pragma once

#include <string>
#include <vector>

namespace roundel::launcher {

/// All of it. Throws BadInput, calling it `kind`, if it cannot be read or is over 64 MiB.
std::string read_text_file(const std::string& path, std::string_view kind);

/// Without their ends, of any system, or byte-order marks. Throws BadInput for UTF-16.
std::vector<std::string_view> lines_of(std::string_view text, std::string_view source);

}  // namespace roundel::launcher
