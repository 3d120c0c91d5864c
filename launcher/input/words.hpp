// Users' text: splitting it as a shell would, and showing it back to them.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "common/text.hpp"

namespace roundel::launcher {

using Words = std::vector<std::string>;

bool is_one_of(char character, std::string_view set);
/// A flag's name without its leading dashes.
std::string without_dashes(std::string_view flag);
/// Whether a word is a flag such as "-x" or "--lr", and not a negative number.
bool is_flag(std::string_view word);

/// Splits as a shell would, honouring quotes and backslashes, but expands nothing. Throws BadInput
/// for an open quote.
Words split_shell_words(std::string_view text);

/// Quotes text for a message: cut short, and with unprintable bytes escaped.
std::string cited(std::string_view text);
/// "; did you mean X?" if one of `known` is close to `word`, and otherwise nothing.
std::string suggestion(std::string_view word, std::span<const std::string> known);

}  // namespace roundel::launcher
