#include "launcher/input/trials.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <span>

#include "common/text.hpp"
#include "launcher/errors.hpp"
#include "launcher/input/text_file.hpp"

namespace roundel::launcher {
namespace {

std::string without_dashes(std::string_view flag) {
  return std::string(flag.substr(std::min(flag.find_first_not_of('-'), flag.size())));
}

/// Refuses the dashes, quotes and spaces that word processors put in. They look like the plain
/// ones, but no program would take them for those.
void refuse_typography(std::string_view word) {
  constexpr std::array<std::pair<std::string_view, std::string_view>, 7> kLookalikes{{
      {"\u2013", "dash"},
      {"\u2014", "dash"},
      {"\u2212", "dash"},
      {"\u2018", "quote"},
      {"\u201C", "quote"},
      {"\u201E", "quote"},
      {"\uFEFF", "space"},
  }};
  for (const auto& [mark, kind] : kLookalikes) {
    if (word.starts_with(mark) || word.find(fmt::format("={}", mark)) != std::string_view::npos) {
      throw BadInput(fmt::format("{} has a typographic {}; type a plain one", cited(word), kind));
    }
  }
}

bool is_one_of(char character, std::string_view set) {
  return set.find(character) != std::string_view::npos;
}

bool is_flag(std::string_view word) {
  const std::string name = without_dashes(word);
  return word.starts_with('-') && !name.empty() && std::isdigit(name[0] & 0xFF) == 0 &&
         name[0] != '.';
}

/// The index of the quote that closes the one at `open`, or else the line's size.
std::size_t closing_quote(std::string_view line, std::size_t open) {
  std::size_t at = open + 1;
  while (at < line.size() && line[at] != line[open])
    at += line[at] == '\\' && line[open] == '"' ? 2 : 1;
  return std::min(at, line.size());
}

/// Calls `take` for each character that is neither quoted nor escaped, until that returns false.
/// That includes each opening quote, and each backslash outside quotes that escapes another.
template <typename Take>
void for_each_bare(std::string_view line, Take take) {
  for (std::size_t at = 0; at < line.size() && take(at); ++at) {
    if (line[at] == '\\') {
      ++at;
    } else if (is_one_of(line[at], "'\"")) {
      at = closing_quote(line, at);
    }
  }
}

bool begins_word(std::string_view line, std::size_t at) {
  return at == 0 || line[at - 1] == ' ' || line[at - 1] == '\t';
}

bool begins_value(std::string_view line, std::size_t at) {
  return begins_word(line, at) || line[at - 1] == '=';
}

/// Whether what follows a # may be more arguments: it begins with a flag, or it has some and the #
/// stands where a flag's value would.
bool may_be_arguments(std::string_view before, std::span<const std::string_view> after) {
  const bool wants_value = is_flag(before) && !is_one_of('=', before);
  return is_flag(after.front()) || (wants_value && std::ranges::any_of(after, [](auto word) {
                                      return is_flag(word) || is_one_of('=', word) || word == "\\";
                                    }));
}

/// Removes the comment. One that follows arguments must look like "# why", since "#fff" or a lone
/// "#" may be a value.
std::string_view without_comment(std::string_view line) {
  std::size_t end = line.size();
  for_each_bare(line, [&](std::size_t at) {
    if (line[at] != '#' || !begins_word(line, at)) return true;
    end = at;
    return false;
  });
  const std::string_view arguments = trimmed(line.substr(0, end));
  const std::vector<std::string_view> comment = words_of(line.substr(end));
  if (arguments.empty() || comment.empty()) return arguments;
  if (comment.size() == 1 || comment[0].find_first_not_of('#') != std::string_view::npos) {
    throw BadInput(cited(comment[0]) +
                   " may be a value or a comment; quote a value, and write a comment as # why");
  }
  if (may_be_arguments(words_of(arguments).back(), std::span(comment).subspan(1))) {
    throw BadInput(cited(line.substr(end)) +
                   " may be arguments or a comment; write '#' for a value, and give a comment like "
                   "this its own line");
  }
  return arguments;
}

/// Whether the backslash at `at`, outside quotes, is surely meant as an escape. Before punctuation
/// inside a word, as in runs\(old), it is as likely to belong to a Windows path or a pattern.
bool is_plain_escape(std::string_view line, std::size_t at) {
  const std::string_view rest = line.substr(at + 1);
  if (rest.empty()) return begins_word(line, at);
  if (rest[0] == '\\') return !begins_value(line, at);  // two at the start may be a network path
  if (is_one_of(rest[0], "#|&;<>$`")) return begins_value(line, at);
  return is_one_of(rest[0], " \t'\"") && !rest.starts_with(" -");
}

/// Whether text in double quotes has a backslash that a shell would drop, but that may be meant.
bool loses_backslash(std::string_view quoted) {
  for (std::size_t at = 0; (at = quoted.find('\\', at)) < quoted.size() - 1; at += 2) {
    const char next = quoted[at + 1];
    if (next == '\\' || (is_one_of(next, "$`") && !begins_value(quoted, at))) return true;
  }
  return false;
}

void refuse_lost_backslashes(std::string_view line) {
  for_each_bare(line, [&](std::size_t at) {
    const bool is_lost =
        line[at] == '"' ? loses_backslash(line.substr(at + 1, closing_quote(line, at) - at - 1))
                        : line[at] == '\\' && !is_plain_escape(line, at);
    if (!is_lost) return true;
    throw BadInput(cited(line) +
                   " would lose a backslash. Put the value in single quotes, or use / in a path. "
                   "To go on to the "
                   "next line, put a space before the backslash");
  });
}

/// Refuses quotes that a shell would drop, but that may be part of a value, as in {"a":1} or it's.
/// Quotes may enclose a word, what follows an =, or a part of a path. They may also meet another
/// quote, as in 'it'\''s'.
void refuse_lost_quotes(std::string_view line) {
  int brackets = 0;
  for_each_bare(line, [&](std::size_t at) {
    if (is_one_of(line[at], "([{")) ++brackets;
    if (is_one_of(line[at], ")]}") && brackets > 0) --brackets;
    if (!is_one_of(line[at], "'\"")) return true;
    const std::size_t after = closing_quote(line, at) + 1;
    const bool opens_well = begins_value(line, at) || is_one_of(line[at - 1], "/'\"");
    const bool closes_well =
        after >= line.size() || (is_one_of(line[after], " \t/\\'\"") && line[after] != line[at]);
    if (opens_well && closes_well && brackets == 0) return true;
    throw BadInput(
        cited(line) +
        R"( would lose quotes that may be part of a value. Put the whole value in the other kind, as in '{"a":1}' or "['a','b']")");
  });
}

void check_line(std::string_view line) {
  try {
    static_cast<void>(nlohmann::json(line).dump());
  } catch (const nlohmann::json::type_error&) {
    throw BadInput(cited(line) + " is not UTF-8; save the file as that");
  }
  if (std::ranges::any_of(line, [](unsigned char one) { return one < ' ' && one != '\t'; })) {
    throw BadInput(cited(line) + " has a control character");
  }
  for_each_bare(line, [&](std::size_t at) {
    const std::string_view rest = line.substr(at);
    if (rest.starts_with("\u00A0")) throw BadInput(cited(line) + " has a no-break space");
    const std::string_view word = rest.substr(0, rest.find_first_of(kBlanks));
    if (begins_word(line, at)) refuse_typography(word);
    if (word.find_first_of("|&;<>") == 0) {
      throw BadInput(
          fmt::format("{} is for a shell, and none is used; quote it to pass it on", cited(word)));
    }
    return true;
  });
}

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
  if (without_dashes(name) == "trial") throw BadInput("{trial} is taken: it is a trial's number");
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

std::vector<Words> parse_trial_file(std::string_view text, std::string_view source) {
  std::vector<Words> trials;
  std::string pending;  // the text so far of lines that end in a backslash
  std::size_t number = 0;
  std::size_t first = 0;
  const std::vector<std::string_view> lines = lines_of(text, source);
  try {
    for (const std::string_view line : lines) {
      ++number;
      if (pending.empty()) first = number;
      if (!pending.empty() && trimmed(line).starts_with('#')) {
        throw BadInput("a comment follows a backslash, and would cut the trial in two; move it");
      }
      pending = std::string(without_comment(pending.append(line)));
      refuse_lost_backslashes(pending);
      const bool goes_on = (pending.size() - pending.find_last_not_of('\\')) % 2 == 0;
      if (goes_on) pending.pop_back();
      if (goes_on && number < lines.size()) continue;
      check_line(pending);
      refuse_lost_quotes(pending);
      if (Words words = split_shell_words(std::exchange(pending, {})); !words.empty())
        trials.push_back(std::move(words));
      if (trials.size() > kMostTrials)
        throw BadInput(fmt::format("the limit is {} trials", kMostTrials));
    }
  } catch (const BadInput& error) {
    throw BadInput(fmt::format("{}:{}: {}", source, first, error.what()));
  }
  if (trials.empty()) throw BadInput(fmt::format("{} lists no trial", source));
  return trials;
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
      throw BadInput(fmt::format("the grid is over the limit of {} trials", kMostTrials));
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
