#include "launcher/experiments/metrics.hpp"

#include <algorithm>
#include <charconv>

#include "runtime/host/text.hpp"

namespace roundel::launcher {
namespace {

bool is_in_name(unsigned char letter) {
  return std::isalnum(letter) != 0 || letter >= 0x80 || letter == '_' || letter == '/' ||
         letter == '@' || letter == '-' || letter == '.';
}

void skip_any_of(std::string_view& text, std::string_view letters) {
  text.remove_prefix(std::min(text.find_first_not_of(letters), text.size()));
}

std::size_t length_of_number(std::string_view text) {
  const char* const start = text.data() + (text.starts_with('+') ? 1 : 0);
  double value = 0;
  const auto [end, error] = std::from_chars(start, text.data() + text.size(), value);
  return error == std::errc::invalid_argument ? 0 : static_cast<std::size_t>(end - text.data());
}

/// `text` follows a name. Empty if it has no number for it.
std::string_view number_after_name(std::string_view text, bool needs_sign) {
  const std::size_t size = text.size();
  skip_any_of(text, "'\" \t");
  const bool has_sign = text.starts_with('=') || text.starts_with(':');
  if (!has_sign && (needs_sign || text.size() == size)) return {};
  skip_any_of(text, "=: \t");
  for (const std::string_view wrapper : {"tensor(", "Array(", "np.float32(", "np.float64("}) {
    if (text.starts_with(wrapper)) text.remove_prefix(wrapper.size());
  }
  const std::string_view number = text.substr(0, length_of_number(text));
  const std::string_view rest = text.substr(number.size());
  // "info" is no infinity, and 12:30 or 1.2.3 no number. A unit may follow digits.
  const bool goes_on =
      rest.size() > 1 && (rest[0] == ':' || rest[0] == '.') && std::isdigit(rest[1] & 0xFF) != 0;
  const bool is_word = !number.empty() && std::isalpha(number.back()) != 0 && !rest.empty() &&
                       std::isalpha(rest[0] & 0xFF) != 0;
  return goes_on || is_word ? "" : number;
}

std::string_view last_number_after(std::string_view name, std::string_view log) {
  for (std::size_t at = log.size();
       at > 0 && (at = log.rfind(name, at - 1)) != std::string_view::npos;) {
    if (at > 0 && is_in_name(log[at - 1])) continue;
    const std::string_view number = number_after_name(log.substr(at + name.size()), false);
    if (!number.empty()) return number;
  }
  return {};
}

Pairs pairs_in(std::string_view line) {
  Pairs pairs;
  for (auto next = line.begin(); next != line.end();) {
    const auto start = std::find_if(next, line.end(), is_in_name);
    next = std::find_if_not(start, line.end(), is_in_name);
    if (start == line.end() || std::isdigit(*start & 0xFF) != 0 || std::ispunct(*start & 0xFF) != 0)
      continue;
    const std::string_view number = number_after_name({next, line.end()}, true);
    if (!number.empty()) pairs.emplace_back(std::string(start, next), number);
  }
  return pairs;
}

}  // namespace

bool is_number(std::string_view text) {
  return !text.empty() && length_of_number(text) == text.size();
}

Pairs find_metrics(std::string_view log, const Words& names) {
  Pairs pairs;
  for (const std::string& name : names) {
    const std::string_view number = last_number_after(name, log);
    if (!number.empty()) pairs.emplace_back(name, number);
  }
  while (names.empty() && pairs.empty() && !log.empty()) {
    const std::size_t start = log.find_last_of("\r\n") + 1;
    // A warning of Python's, such as "train.py:12: UserWarning", has none, but one of ours may.
    if (log.find("roundel", start) == std::string_view::npos) pairs = pairs_in(log.substr(start));
    log = log.substr(0, start == 0 ? 0 : start - 1);
  }
  return pairs;
}

}  // namespace roundel::launcher
