// Small operations on the text of variables, flags and system files.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace roundel {

inline constexpr std::string_view kBlanks = " \t\r\n";

std::string_view trimmed(std::string_view text);
std::string lower_case(std::string_view text);
/// Splits at each separator. Empty pieces are kept, so empty text gives one piece.
std::vector<std::string_view> split(std::string_view text, char separator);
std::vector<std::string_view> words_of(std::string_view text);

/// Parses text that has only digits, if the number fits in an int.
std::optional<int> whole_number(std::string_view text);

/// Parses "0-2,5" as 0, 1, 2 and 5. Returns nothing for other text, or for a number above `most`.
std::optional<std::vector<int>> parse_ranges(std::string_view text, int most);
/// The reverse of parse_ranges().
std::string ranges_text(std::span<const int> numbers);

/// Text that a shell would split into the same words.
std::string join_shell_words(std::span<const std::string> words);

/// A count with its noun, such as "1 rank" or "3 ranks".
std::string counted(std::size_t count, std::string_view noun);
/// What an errno means.
std::string error_text(int code);
/// Formats a table: a line for each row, in columns as wide as their longest cells.
std::string in_columns(const std::vector<std::vector<std::string>>& rows);

}  // namespace roundel
