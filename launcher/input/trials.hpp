// The trials that `roundel scale` and `roundel sweep` run, from --vary and --file. All of these
// functions throw BadInput.
#pragma once

#include <optional>

#include "launcher/input/words.hpp"

namespace roundel::launcher {

inline constexpr std::size_t kMostTrials = 100'000;

/// Names and values, in order.
using Pairs = std::vector<std::pair<std::string, std::string>>;

/// One --vary: a parameter and its values. A plain value.
struct Variation {
  std::string name;  // as the user wrote it, with or without dashes
  Words values;
};

using Grid = std::vector<Variation>;

/// One command to run, and the parameters that set it apart from the others. A plain value.
struct Trial {
  Words command;
  Pairs parameters;
};

/// Adds "name=a,b,c" to the grid.
void add_variation(Grid& grid, std::string_view text);

/// Makes a trial for each of `lines` at each point of the grid. The last variation changes fastest.
std::vector<Trial> list_trials(const Words& command, const std::vector<Words>& lines,
                               const Grid& grid);

/// Replaces each "{name}" with `value`, and returns whether there was one.
bool fill_in(Words& words, std::string_view name, std::string_view value);

}  // namespace roundel::launcher
