// The environment variables as a map, so that code which depends on them can be tested.
#pragma once

#include <map>
#include <optional>
#include <string>

namespace roundel {

using Environment = std::map<std::string, std::string, std::less<>>;

Environment current_environment();
std::string own_host_name();

/// The variable's value, or empty if it is not set.
std::string_view value_of(const Environment& environment, std::string_view name);
/// The variable's value, if that is a whole number.
std::optional<int> number_in(const Environment& environment, std::string_view name);

}  // namespace roundel
