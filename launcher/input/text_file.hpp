#pragma once

#include <string>

namespace roundel::launcher {

/// All of it. Throws BadInput, calling it `kind`, if it cannot be read or is over 64 MiB.
std::string read_text_file(const std::string& path, std::string_view kind);

}  // namespace roundel::launcher
