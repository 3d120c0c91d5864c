#include "launcher/input/trials.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "common/text.hpp"
#include "launcher/errors.hpp"

namespace roundel::launcher {
namespace {

/// Reads "--name a b", "--name=a", "name=a" and "--switch". Other words are the "argument".
Pairs parameters_in(const Words& words) {
  Pairs pairs;
  const auto extend = [&](const std::string& name, std::string_view value) {
    auto pair = std::ranges::find(pairs, name, &Pairs::value_type::first);
    if (pair == pairs.end()) {
      pairs.emplace_back(name, value);
    } else {
      pair->second.append(" ").append(value);
    }
  };
  std::string open_flag;
  for (auto word = words.begin(); word != words.end(); ++word) {
    const std::size_t equals = word->find('=');
    const bool follows_flag = word != words.begin() && !open_flag.empty() && is_flag(word[-1]);
    if (equals != std::string::npos && equals > 0 && (is_flag(*word) || !follows_flag)) {
      extend(without_dashes(word->substr(0, equals)), word->substr(equals + 1));
      open_flag.clear();
    } else if (is_flag(*word)) {
      open_flag = without_dashes(*word);
      if (word + 1 == words.end() || is_flag(word[1])) extend(open_flag, "true");
    } else {
      extend(open_flag.empty() ? "argument" : open_flag, *word);
    }
  }
  return pairs;
}

/// Splits at commas. A comma in brackets belongs to its value, as in "[64,64],[128]".
std::vector<std::string_view> split_values(std::string_view text) {
  std::vector<std::string_view> values;
  std::size_t start = 0;
  int depth = 0;
  for (std::size_t at = 0; at < text.size(); ++at) {
    if (is_one_of(text[at], "([{")) ++depth;
    if (depth > 0 && is_one_of(text[at], ")]}")) --depth;
    if (depth > 0 || text[at] != ',') continue;
    values.push_back(text.substr(start, at - start));
    start = at + 1;
  }
  if (depth > 0) throw BadInput(cited(text) + " has a bracket that is not closed");
  values.push_back(text.substr(start));
  return values;
}

}  // namespace

void add_variation(Grid& grid, std::string_view text) {
  const std::size_t equals = text.find('=');
  const std::string_view name = trimmed(text.substr(0, equals));
  if (equals == std::string_view::npos || without_dashes(name).empty()) {
    throw BadInput(cited(text) + " is not of the form batch-size=32,128");
  }
  if (without_dashes(name) == "trial")
    throw BadInput("{trial} is reserved for the trial's number; choose another name");
  if (std::ranges::any_of(
          grid, [&](auto& one) { return without_dashes(one.name) == without_dashes(name); })) {
    throw BadInput(cited(name) + " is varied twice; list all its values at once");
  }
  Words& values = grid.emplace_back(Variation{std::string(name), {}}).values;
  for (const std::string_view value : split_values(text.substr(equals + 1))) {
    if (values.emplace_back(trimmed(value)).empty())
      throw BadInput(cited(text) + " has an empty value");
  }
}

bool fill_in(Words& words, std::string_view name, std::string_view value) {
  const std::string blank = fmt::format("{{{}}}", name);
  bool has_found = false;
  for (std::string& word : words) {
    for (std::size_t at = 0; (at = word.find(blank, at)) != std::string::npos; at += value.size()) {
      word.replace(at, blank.size(), value);
      has_found = true;
    }
  }
  return has_found;
}

std::vector<Trial> list_trials(const Words& command, const std::vector<Words>& lines,
                               const Grid& grid) {
  std::vector<Trial> trials;
  for (const Words& line : lines) {
    Words& words = trials.emplace_back(Trial{command, parameters_in(line)}).command;
    words.insert(words.end(), line.begin(), line.end());
  }
  for (const auto& [flag, values] : grid) {
    if (trials.size() * values.size() > kMostTrials) {
      throw BadInput(fmt::format(
          "--vary gives more combinations than the limit of {} trials; list fewer values",
          kMostTrials));
    }
    const std::string name = without_dashes(flag);
    for (const Trial& coarser : std::exchange(trials, {})) {
      for (const std::string& value : values) {
        Trial& trial = trials.emplace_back(coarser);
        std::erase_if(trial.parameters, [&](const auto& pair) { return pair.first == name; });
        trial.parameters.emplace_back(name, value);
        if (fill_in(trial.command, name, value)) continue;
        trial.command.insert(trial.command.end(), {flag == name ? "--" + name : flag, value});
      }
    }
  }
  return trials;
}

}  // namespace roundel::launcher
