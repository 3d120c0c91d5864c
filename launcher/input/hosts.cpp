#include "launcher/input/hosts.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <unordered_map>

#include "common/text.hpp"
#include "launcher/errors.hpp"
#include "launcher/input/text_file.hpp"

namespace roundel::launcher {
namespace {

int parse_slots(std::string_view text) {
  const std::optional<int> slots = whole_number(trimmed(text));
  if (!slots || *slots < 1 || *slots > kMostRanksOnHost) {
    throw BadInput(fmt::format("slots must be a number from 1 to {}, but is {}", kMostRanksOnHost,
                               cited(trimmed(text))));
  }
  return *slots;
}

/// Parses what follows a name: "slots=4", with Open MPI's "max_slots=8" beside it or in its place.
std::optional<int> parse_slot_fields(std::string_view fields) {
  std::optional<int> slots;
  std::optional<int> most;
  while (!(fields = trimmed(fields)).empty()) {
    const std::size_t equals = fields.find('=');
    const std::string key = lower_case(trimmed(fields.substr(0, equals)));
    std::optional<int>& field = key == "slots" ? slots : most;
    if (equals == std::string_view::npos || field ||
        (key != "slots" && key != "max_slots" && key != "max-slots")) {
      throw BadInput(
          fmt::format("unexpected {} follows the host's name; write host, host:4 or host slots=4",
                      cited(fields)));
    }
    fields = trimmed(fields.substr(equals + 1));
    const std::string_view value = fields.substr(0, fields.find_first_of(kBlanks));
    field = parse_slots(value);
    fields.remove_prefix(value.size());
  }
  return slots ? slots : most;
}

/// Adds up the mentions of each host.
class HostCounter {
 public:
  explicit HostCounter(Repeats repeats) : repeats_(repeats) {}

  void add_line(std::string_view line) {
    const std::vector<std::string_view> entries = split_host_list(line);
    for (const std::string_view entry : entries) add_entry(trimmed(entry));
    if (entries.size() > 1 && line.find('=') != std::string_view::npos) {
      throw BadInput("it is unclear which hosts slots= is for; write a:4,b:4, or a line for each");
    }
  }

  Hosts finish() && {
    const bool counts_mentions = std::any_of(totals_.begin(), totals_.end(),
                                             [](const Mentions& one) { return one.bare > 1; });
    Hosts hosts;
    hosts.reserve(totals_.size());
    for (Mentions& one : totals_) {
      const bool is_open = one.slots == 0 && !counts_mentions;
      hosts.push_back(
          {std::move(one.name), is_open ? std::nullopt : std::optional(one.slots + one.bare)});
    }
    return hosts;
  }

 private:
  /// The totals for one host.
  struct Mentions {
    std::string name;
    int slots = 0;
    int bare = 0;  // the number of mentions that had no count
  };

  void add_entry(std::string_view entry) {
    refuse_ipv6_address(entry.substr(0, entry.find_first_of(kBlanks)));
    const std::size_t end = std::min(entry.find_first_of(": \t"), entry.size());
    const Words names = expand_host_range(entry.substr(0, end), room_);
    room_ -= names.size();
    const std::string_view rest = trimmed(entry.substr(end));
    const std::optional<int> slots =
        rest.starts_with(':') ? parse_slots(rest.substr(1)) : parse_slot_fields(rest);
    for (const std::string& name : names) add(name, slots);
  }

  void add(const std::string& name, std::optional<int> slots) {
    const auto [position, is_new] = index_.try_emplace(lower_case(name), totals_.size());
    if (is_new) totals_.push_back({name});
    if (!is_new && repeats_ == Repeats::kAreIgnored) return;
    Mentions& mentions = totals_[position->second];
    (slots ? mentions.slots : mentions.bare) += slots.value_or(1);
    if (mentions.slots + mentions.bare > kMostRanksOnHost) {
      throw BadInput(fmt::format("{} goes past the limit of {} slots", name, kMostRanksOnHost));
    }
  }

  Repeats repeats_;
  std::size_t room_ = kMostHosts;
  std::vector<Mentions> totals_;
  std::unordered_map<std::string, std::size_t> index_;
};

}  // namespace

Hosts parse_host_file(std::string_view text, std::string_view source, Repeats repeats) {
  HostCounter counter(repeats);
  for (int number = 0; std::string_view line : lines_of(text, source)) {
    ++number;
    try {
      line = trimmed(line.substr(0, line.find('#')));
      if (!line.empty()) counter.add_line(line);
    } catch (const BadInput& error) {
      throw BadInput(fmt::format("{}:{}: {}", source, number, error.what()));
    }
  }
  Hosts hosts = std::move(counter).finish();
  if (hosts.empty()) throw BadInput(fmt::format("{} names no host; list one on each line", source));
  return hosts;
}

Hosts merge_aliases(Hosts hosts, const std::function<bool(std::string_view)>& is_alias) {
  Hosts merged;
  std::optional<std::size_t> first;
  for (Host& host : hosts) {
    if (!is_alias(host.name)) {
      merged.push_back(std::move(host));
    } else if (first) {
      merged[*first].slots = merged[*first].slots.value_or(1) + host.slots.value_or(1);
    } else {
      first = merged.size();
      merged.push_back(std::move(host));
    }
  }
  return merged;
}

Hosts parse_host_flag(std::string_view text) {
  HostCounter counter(Repeats::kAddSlots);
  try {
    counter.add_line(text);
  } catch (const BadInput& error) {
    throw BadInput(fmt::format("-H: {}", error.what()));
  }
  return std::move(counter).finish();
}

}  // namespace roundel::launcher
