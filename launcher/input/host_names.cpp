#include "launcher/input/host_names.hpp"

#include <arpa/inet.h>
#include <fmt/format.h>

#include <algorithm>
#include <cstdint>

#include "common/text.hpp"
#include "launcher/errors.hpp"

namespace roundel::launcher {
namespace {

constexpr std::size_t kLongestHostName = 253;  // as in DNS

/// A range in brackets, such as 08-10, and the width to which its numbers are padded.
struct NumberRun {
  std::int64_t first;
  std::int64_t last;
  std::size_t width;
};

/// A piece of a pattern: literal text, and the ranges in the brackets that follow it, if any do.
struct NamePart {
  std::string_view text;
  std::vector<NumberRun> runs;
};

NumberRun parse_number_run(std::string_view run, std::string_view pattern) {
  const std::vector<std::string_view> ends = split(run, '-');
  for (const std::string_view end : ends) {
    if (!end.empty() && end.find_first_not_of("0123456789") == end.npos && !whole_number(end)) {
      throw BadInput(fmt::format("{} has a number that is too large; the limit is {} hosts",
                                 cited(pattern), kMostHosts));
    }
  }
  const std::optional<int> first = whole_number(ends.front());
  const std::optional<int> last = whole_number(ends.back());
  if (ends.size() > 2 || !first || !last || *first > *last) {
    throw BadInput(fmt::format(
        "{} has {} in brackets, but a number or a rising range such as 01-08 is expected",
        cited(pattern), cited(run)));
  }
  return {*first, *last, ends.front().size()};
}

std::vector<NamePart> parse_name_parts(std::string_view pattern) {
  std::vector<NamePart> parts;
  std::string_view rest = pattern;
  for (std::size_t open = 0; (open = rest.find('[')) != std::string_view::npos;) {
    const std::size_t close = rest.find(']', open);
    if (close == std::string_view::npos) {
      throw BadInput(fmt::format("{} has a bracket that is not closed", cited(pattern)));
    }
    NamePart& part = parts.emplace_back(NamePart{rest.substr(0, open), {}});
    for (const std::string_view run : split(rest.substr(open + 1, close - open - 1), ',')) {
      part.runs.push_back(parse_number_run(run, pattern));
    }
    rest.remove_prefix(close + 1);
  }
  parts.push_back({rest, {}});
  return parts;
}

bool fits(const std::vector<NamePart>& parts, std::size_t room) {
  double count = 1;
  for (const NamePart& part : parts) {
    double choices = 0;
    for (const NumberRun& run : part.runs) choices += static_cast<double>(run.last - run.first + 1);
    count *= std::max(choices, 1.0);
  }
  return count <= static_cast<double>(room);
}

std::string first_name_of(const std::vector<NamePart>& parts) {
  std::string name;
  for (const NamePart& part : parts) {
    name += part.text;
    if (!part.runs.empty()) name += fmt::format("{:0{}}", part.runs[0].first, part.runs[0].width);
  }
  return name;
}

}  // namespace

void refuse_ipv6_address(std::string_view word) {
  const auto is_address = [](std::string_view text) {
    in6_addr parsed{};
    return inet_pton(AF_INET6, std::string(text).c_str(), &parsed) == 1;
  };
  std::string_view bare = word.substr(word.starts_with('[') ? 1 : 0);
  bare = bare.substr(0, bare.find_first_of("]%"));
  if (!is_address(bare) && !is_address(bare.substr(0, bare.rfind(':')))) return;
  throw BadInput(
      fmt::format("{} is an IPv6 address, and ranks reach `roundel run` over IPv4 only; give the "
                  "host's name or its IPv4 address",
                  cited(word)));
}

void check_host_name(std::string_view name) {
  const auto is_allowed = [](unsigned char character) {
    return std::isalnum(character) != 0 || character == '_' || character == '-' || character == '.';
  };
  if (name.empty()) throw BadInput("a host's name is missing");
  refuse_ipv6_address(name);
  if (name.find('@') != std::string_view::npos) {
    throw BadInput(fmt::format(
        "{} is not a host name; leave out the user name, and set it as User in ~/.ssh/config",
        cited(name)));
  }
  if (name[0] == '-' || name[0] == '.' || name.size() > kLongestHostName ||
      !std::all_of(name.begin(), name.end(), is_allowed)) {
    throw BadInput(
        fmt::format("{} is not a host name. A name has up to {} letters, digits, '_', '-' and '.', "
                    "and cannot start with '-' or '.'",
                    cited(name), kLongestHostName));
  }
}

std::vector<std::string_view> split_host_list(std::string_view list) {
  std::vector<std::string_view> entries;
  std::size_t start = 0;
  bool is_in_brackets = false;
  for (std::size_t at = 0; at < list.size(); ++at) {
    if (list[at] == '[' || list[at] == ']') is_in_brackets = list[at] == '[';
    if (list[at] != ',' || is_in_brackets) continue;
    entries.push_back(list.substr(start, at - start));
    start = at + 1;
  }
  entries.push_back(list.substr(start));
  return entries;
}

Words expand_host_range(std::string_view pattern, std::size_t room) {
  const std::vector<NamePart> parts = parse_name_parts(pattern);
  if (!fits(parts, room)) {
    throw BadInput(fmt::format("{} goes past the limit of {} hosts", cited(pattern), kMostHosts));
  }
  check_host_name(first_name_of(parts));
  Words names{""};
  for (const NamePart& part : parts) {
    Words longer;
    for (std::string& name : names) {
      name += part.text;
      for (const NumberRun& run : part.runs) {
        for (std::int64_t number = run.first; number <= run.last; ++number) {
          longer.push_back(fmt::format("{}{:0{}}", name, number, run.width));
          if (longer.back().size() > kLongestHostName) check_host_name(longer.back());
        }
      }
    }
    if (!part.runs.empty()) names = std::move(longer);
  }
  return names;
}

bool is_same_host(std::string_view one, std::string_view other) {
  if (one.size() > other.size()) std::swap(one, other);
  return lower_case(other.substr(0, one.size())) == lower_case(one) &&
         (other.size() == one.size() || other[one.size()] == '.');
}

}  // namespace roundel::launcher
