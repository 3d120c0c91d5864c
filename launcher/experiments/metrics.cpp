#include "launcher/experiments/metrics.hpp"

#include <algorithm>
#include <array>
#include <charconv>
#include <map>

#include "common/text.hpp"

namespace roundel::launcher {
namespace {

bool is_in_name(unsigned char character) {
  return std::isalnum(character) != 0 || character >= 0x80 || character == '_' ||
         character == '/' || character == '@' || character == '-' || character == '.';
}

bool is_digit_at(std::string_view text, std::size_t at) {
  return at < text.size() && std::isdigit(text[at] & 0xFF) != 0;
}

void skip_any_of(std::string_view& text, std::string_view characters) {
  text.remove_prefix(std::min(text.find_first_not_of(characters), text.size()));
}

std::string without_colours(std::string_view text) {
  std::string plain;
  for (std::size_t at = 0; (at = text.find("\x1b[")) != std::string_view::npos;) {
    plain += text.substr(0, at);
    text.remove_prefix(at + 2);
    skip_any_of(text, "0123456789;?");
    text.remove_prefix(text.empty() ? 0 : 1);
  }
  return plain.append(text);
}

std::size_t length_of_number(std::string_view text) {
  const char* const start = text.data() + (text.starts_with('+') ? 1 : 0);
  double value = 0;
  const auto [end, error] = std::from_chars(start, text.data() + text.size(), value);
  return error == std::errc::invalid_argument ? 0 : static_cast<std::size_t>(end - text.data());
}

/// The number that `text` begins with, if any. One with commas in it is kept as it was printed.
std::string_view number_in_front(std::string_view text) {
  std::size_t length = length_of_number(text);
  while (length > 0 && text.substr(length).starts_with(',') && is_digit_at(text, length + 1)) {
    length += 1 + length_of_number(text.substr(length + 1));
  }
  const std::string_view rest = text.substr(length);
  if (length == 0 || rest.empty()) return text.substr(0, length);
  // "info" must not be read as inf, nor 12:30 or 1.2.3 as a number. A unit may follow digits.
  const bool goes_on = (rest[0] == ':' || rest[0] == '.') && is_digit_at(rest, 1);
  const bool is_word = std::isalpha(text[length - 1]) != 0 && std::isalpha(rest[0] & 0xFF) != 0;
  return goes_on || is_word ? "" : text.substr(0, length);
}

/// The scalar that `text` begins with, printed as 0.5, '0.5', tensor(0.5) or tf.Tensor([0.5], ...).
std::string_view scalar_in_front(std::string_view text) {
  if (text.starts_with('\'') || text.starts_with('"')) {
    // The number must fill its quotes, since '3d-unet' and '2024-05-01' are text.
    std::string_view value = trimmed(text.substr(1, text.find(text[0], 1) - 1));
    if (value.ends_with('%')) value.remove_suffix(1);
    return number_in_front(value) == value ? value : "";
  }
  for (const std::string_view wrapper : {"tensor(", "tf.Tensor(", "Array(", "array(", "np.float16(",
                                         "np.float32(", "np.float64(", "np.int32(", "np.int64("}) {
    if (text.starts_with(wrapper)) text.remove_prefix(wrapper.size());
  }
  if (!text.starts_with('[')) return number_in_front(text);
  skip_any_of(text, "[");
  const std::string_view number = number_in_front(text);
  return is_number(number) && text.substr(number.size()).starts_with(']') ? number : "";
}

/// The number at the start of `text`, which is what follows a name, or empty. With `needs_sign`, a
/// '=' or ':' must come first.
std::string_view number_after_name(std::string_view text, bool needs_sign) {
  const std::size_t size = text.size();
  skip_any_of(text, "'\" \t");
  const bool has_sign = text.starts_with('=') || text.starts_with(':');
  if (!has_sign && (needs_sign || text.size() == size)) return {};
  skip_any_of(text, "=: \t");
  return scalar_in_front(text);
}

/// Whether `text`, which follows a name, gives it a value, as "=None" and "': null" do. A colon
/// after a bare name may just be prose.
bool gives_value(std::string_view text) {
  constexpr std::array<std::string_view, 6> kSigns{"=", " = ", "':", "\":", ": None", ": null"};
  return std::ranges::any_of(kSigns, [&](auto sign) { return text.starts_with(sign); });
}

std::string_view last_number_after(std::string_view name, std::string_view log) {
  for (std::size_t at = log.size();
       at > 0 && (at = log.rfind(name, at - 1)) != std::string_view::npos;) {
    if (at > 0 && is_in_name(log[at - 1])) continue;
    const std::string_view rest = log.substr(at + name.size());
    const std::string_view number = number_after_name(rest, false);
    // Stop at "loss=None", or an earlier epoch's loss would be taken for the result.
    if (!number.empty() || gives_value(rest)) return number;
  }
  return {};
}

bool names_source_file(std::string_view name) {
  constexpr std::array<std::string_view, 8> kEndings{".py", ".c", ".cc",  ".cpp",
                                                     ".cu", ".h", ".hpp", ".cuh"};
  return std::ranges::any_of(kEndings, [&](auto ending) { return name.ends_with(ending); });
}

/// The names and numbers on a line. A name that recurs, as in "train loss: 1, val loss: 2", is
/// extended by the word before it.
Pairs pairs_in(std::string_view line) {
  Pairs pairs;
  Words longer_names;
  std::string_view word_before;
  for (auto next = line.begin(); next != line.end();) {
    const auto start = std::find_if(next, line.end(), is_in_name);
    if (std::string_view(next, start) != " ") word_before = {};
    next = std::find_if_not(start, line.end(), is_in_name);
    const std::string_view name(start, next);
    const bool is_name = !name.empty() && !is_digit_at(name, 0) &&
                         std::ispunct(name[0] & 0xFF) == 0 && !names_source_file(name);
    const std::string_view number = is_name ? number_after_name({next, line.end()}, true) : "";
    if (!number.empty()) {
      pairs.emplace_back(name, number);
      longer_names.emplace_back(word_before.empty() ? start : word_before.begin(), next);
    }
    word_before = is_name ? name : "";
  }
  std::map<std::string, int> counts;
  for (const auto& pair : pairs) ++counts[pair.first];
  for (std::size_t at = 0; at < pairs.size(); ++at) {
    if (counts[pairs[at].first] > 1) pairs[at].first = longer_names[at];
  }
  return pairs;
}

/// Whether a line is a warning or is Roundel's own. Python follows a warning with the line of
/// source that it is about, and that line counts too.
bool is_diagnostic(std::string_view line, std::string_view line_before) {
  const auto has = [](std::string_view text, std::string_view part) {
    return text.find(part) != std::string_view::npos;
  };
  return has(line, "roundel: ") || has(line, "[roundel rank ") ||
         has(lower_case(line), "warning") ||
         (has(line_before, "Warning: ") && has(line.substr(0, 10), "  "));
}

}  // namespace

bool is_number(std::string_view text) {
  return !text.empty() && length_of_number(text) == text.size();
}

Pairs find_metrics(std::string_view log, const Words& names) {
  std::string text = without_colours(log);
  Pairs pairs;
  for (const std::string& name : names) {
    const std::string_view number = last_number_after(name, text);
    if (!number.empty()) pairs.emplace_back(name, number);
  }
  if (!names.empty()) return pairs;
  std::ranges::replace(text, '\r', '\n');
  const std::vector<std::string_view> lines = split(text, '\n');
  for (std::size_t at = lines.size(); at-- > 0 && pairs.empty();) {
    if (!is_diagnostic(lines[at], at > 0 ? lines[at - 1] : "")) pairs = pairs_in(lines[at]);
  }
  return pairs;
}

}  // namespace roundel::launcher
