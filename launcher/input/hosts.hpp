// The hosts that a user names, with -H or in a file. All of these throw BadInput.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>

#include "launcher/input/host_names.hpp"

namespace roundel::launcher {

inline constexpr int kMostRanks = 1'000'000;
inline constexpr int kMostRanksOnHost = 4096;

/// A host that the user has named. A plain value.
struct Host {
  std::string name;
  std::optional<int> slots;  // absent if the user gave no count

  bool operator==(const Host&) const = default;
};

using Hosts = std::vector<Host>;

/// What a second mention of a host does.
enum class Repeats : std::uint8_t { kAddSlots, kAreIgnored };

/// Returns each host once, in order of first mention. If any name is repeated without a count, as
/// in a scheduler's node file, every mention without a count stands for one slot. Errors cite
/// `source` and the line.
Hosts parse_host_file(std::string_view text, std::string_view source,
                      Repeats repeats = Repeats::kAddSlots);

/// The same for the one line of -H.
Hosts parse_host_flag(std::string_view text);

/// Merges the hosts that `is_alias` picks into one, which has the first of their names and all
/// their slots.
Hosts merge_aliases(Hosts hosts, const std::function<bool(std::string_view)>& is_alias);

}  // namespace roundel::launcher
