// The settings that `roundel scale` and `roundel sweep` try. All of these throw BadInput.
#pragma once

#include <optional>

#include "launcher/input/words.hpp"

namespace roundel::launcher {

inline constexpr std::size_t kMostTrials = 100'000;

/// Names and values, in order.
using Pairs = std::vector<std::pair<std::string, std::string>>;

/// A plain value.
struct Variation {
  std::string name;  // as the user wrote it, with or without dashes
  Words values;
};

using Grid = std::vector<Variation>;

/// A plain value.
struct Trial {
  Words command;
  Pairs parameters;
};

/// From "name=a,b,c".
void add_variation(Grid& grid, std::string_view text);

/// The words of each line that has any. Errors cite `source` and the line.
std::vector<Words> parse_trial_file(std::string_view text, std::string_view source);

/// Each of `lines` with each point of the grid, whose last variation changes fastest.
std::vector<Trial> list_trials(const Words& command, const std::vector<Words>& lines,
                               const Grid& grid);

/// Puts `value` for each "{name}", and says whether there was one.
bool fill_in(Words& words, std::string_view name, std::string_view value);

}  // namespace roundel::launcher
