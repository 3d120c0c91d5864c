#include "launcher/input/words.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <numeric>
#include <utility>

#include "common/text.hpp"
#include "launcher/errors.hpp"

namespace roundel::launcher {
namespace {

std::size_t edit_distance(std::string_view from, std::string_view to) {
  std::vector<std::size_t> row(to.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char character : from) {
    std::size_t diagonal = row[0]++;
    for (std::size_t column = 1; column < row.size(); ++column) {
      const std::size_t replaced = diagonal + (character == to[column - 1] ? 0 : 1);
      diagonal = row[column];
      row[column] = std::min({replaced, row[column] + 1, row[column - 1] + 1});
    }
  }
  return row.back();
}

}  // namespace

std::string without_dashes(std::string_view flag) {
  return std::string(flag.substr(std::min(flag.find_first_not_of('-'), flag.size())));
}

bool is_one_of(char character, std::string_view set) {
  return set.find(character) != std::string_view::npos;
}

bool is_flag(std::string_view word) {
  const std::string name = without_dashes(word);
  return word.starts_with('-') && !name.empty() && std::isdigit(name[0] & 0xFF) == 0 &&
         name[0] != '.';
}

Words split_shell_words(std::string_view text) {
  Words words;
  bool is_in_word = false;
  char quote = 0;
  for (std::size_t at = 0; at < text.size(); ++at) {
    const char character = text[at];
    if (quote == 0 && is_one_of(character, kBlanks)) {
      is_in_word = false;
      continue;
    }
    if (!std::exchange(is_in_word, true)) words.emplace_back();
    const bool escapes = character == '\\' && at + 1 < text.size() &&
                         (quote == 0 || (quote == '"' && is_one_of(text[at + 1], "\"\\$`")));
    if (escapes) {
      words.back() += text[++at];
    } else if (quote == 0 && (character == '\'' || character == '"')) {
      quote = character;
    } else if (character == quote) {
      quote = 0;
    } else {
      words.back() += character;
    }
  }
  if (quote != 0) throw BadInput(fmt::format("{} has a quote that is not closed", cited(text)));
  return words;
}

std::string cited(std::string_view text) {
  constexpr std::size_t kMostShown = 80;
  std::string shown;
  for (const unsigned char character : text.substr(0, kMostShown)) {
    shown += std::isprint(character) != 0 ? std::string(1, static_cast<char>(character))
                                          : fmt::format("\\x{:02x}", character);
  }
  return fmt::format("'{}{}'", shown, text.size() > kMostShown ? "..." : "");
}

std::string suggestion(std::string_view word, std::span<const std::string> known) {
  std::size_t least = std::min<std::size_t>(word.size() / 3, 4) + 1;
  std::string_view closest;
  for (const std::string& candidate : known) {
    if (const std::size_t distance = edit_distance(word, candidate); distance < least) {
      least = distance;
      closest = candidate;
    }
  }
  return closest.empty() ? "" : fmt::format("; did you mean {}?", closest);
}

}  // namespace roundel::launcher
