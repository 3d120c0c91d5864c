// Reads the text files that a user or a scheduler names.
#pragma once

#include <string>
#include <vector>

namespace roundel::launcher {

/// Reads a whole file. Throws BadInput, calling the file a `kind`, if it cannot be read or is over
/// `most_mib` MiB.
std::string read_text_file(const std::string& path, std::string_view kind,
                           std::size_t most_mib = 64);

/// Splits at LF, CR or CRLF, and drops byte-order marks. Throws BadInput for UTF-16.
std::vector<std::string_view> lines_of(std::string_view text, std::string_view source);

}  // namespace roundel::launcher
