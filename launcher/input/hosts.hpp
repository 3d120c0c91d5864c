// The hosts that a user names, with -H or in a file. All of these throw BadInput.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>

#include "launcher/input/host_names.hpp"

namespace roundel::launcher {

inline constexpr int kMostRanks = 1'000'000;
inline constexpr int kMostRanksOnHost = 4096;

/// A plain value.
struct Host {
  std::string name;
  std::optional<int> slots;  // absent if it is left to us

  bool operator==(const Host&) const = default;
};

using Hosts = std::vector<Host>;

enum class Repeats : std::uint8_t { kAddSlots, kAreIgnored };

/// Each host once, in order of first mention. If a name without a count is repeated, every such
/// mention stands for one slot. Errors cite `source` and the line.
Hosts parse_host_file(std::string_view text, std::string_view source,
                      Repeats repeats = Repeats::kAddSlots);

/// The same for the one line of -H.
Hosts parse_host_flag(std::string_view text);

/// Makes one host, under the first of its names, of those that `is_alias` picks.
Hosts merge_aliases(Hosts hosts, const std::function<bool(std::string_view)>& is_alias);

}  // namespace roundel::launcher
