// Host names, and Slurm's notation for ranges of them. All of these throw BadInput.
#pragma once

#include "launcher/input/words.hpp"

namespace roundel::launcher {

inline constexpr std::size_t kMostHosts = 1'000'000;

/// Refuses a name that a program could take for an option, or a shell for syntax.
void check_host_name(std::string_view name);

/// Throws if `word` is an IPv6 address, in brackets or not, with or without a zone or a count.
void refuse_ipv6_address(std::string_view word);

/// Splits at the commas that are outside brackets.
std::vector<std::string_view> split_host_list(std::string_view list);

/// Expands a range: "r[0-1]n[08,10]" is r0n08, r0n10, r1n08 and r1n10. More names than `room` are
/// refused before any is made.
Words expand_host_range(std::string_view pattern, std::size_t room = kMostHosts);

/// Whether the two are the same but for case, or a domain that only one has.
bool is_same_host(std::string_view one, std::string_view other);

}  // namespace roundel::launcher
