#include "launcher/input/trial_file.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>
#include <span>

#include "common/text.hpp"
#include "launcher/errors.hpp"
#include "launcher/input/text_file.hpp"
#include "launcher/input/trials.hpp"

namespace roundel::launcher {
namespace {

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
                   " may be a value or a comment. If it is a value, put it in quotes; if it is a "
                   "comment, put a space after the #");
  }
  if (may_be_arguments(words_of(arguments).back(), std::span(comment).subspan(1))) {
    throw BadInput(cited(line.substr(end)) +
                   " may be arguments or a comment. If the # is a value, put it in quotes; if it "
                   "starts a comment, move that to its own line");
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
    throw BadInput(cited(line) +
                   " would lose quotes that may be part of a value. Put the whole value in the "
                   "other kind of quotes, "
                   R"(as in '{"a":1}' or "['a','b']")");
  });
}

void check_line(std::string_view line) {
  try {
    static_cast<void>(nlohmann::json(line).dump());
  } catch (const nlohmann::json::type_error&) {
    throw BadInput(cited(line) + " is not UTF-8; save the file as UTF-8");
  }
  if (std::ranges::any_of(line, [](unsigned char one) { return one < ' ' && one != '\t'; })) {
    throw BadInput(cited(line) + " has a control character; remove it");
  }
  for_each_bare(line, [&](std::size_t at) {
    const std::string_view rest = line.substr(at);
    if (rest.starts_with("\u00A0"))
      throw BadInput(cited(line) + " has a no-break space; type a plain one");
    const std::string_view word = rest.substr(0, rest.find_first_of(kBlanks));
    if (begins_word(line, at)) refuse_typography(word);
    if (word.find_first_of("|&;<>") == 0) {
      throw BadInput(
          fmt::format("{} is shell syntax, but trials are not run by a shell; to pass it as an "
                      "argument, put it in quotes",
                      cited(word)));
    }
    return true;
  });
}

}  // namespace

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
        throw BadInput(
            "a comment follows a line that ends in a backslash, and would cut the trial in two; "
            "move the comment above the trial");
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
        throw BadInput(
            fmt::format("the limit is {} trials; split the file into several sweeps", kMostTrials));
    }
  } catch (const BadInput& error) {
    throw BadInput(fmt::format("{}:{}: {}", source, first, error.what()));
  }
  if (trials.empty()) throw BadInput(fmt::format("{} lists no trial", source));
  return trials;
}

}  // namespace roundel::launcher
