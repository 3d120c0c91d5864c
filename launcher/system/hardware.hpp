// This host, as the launcher needs to know it.
#pragma once

#include "launcher/plan/layout.hpp"

namespace roundel::launcher {

/// As visible_gpus(), but it asks nvidia-smi where there are no device files.
Words find_gpus(const Environment& environment);

Shape shape_of_this_host(const Environment& environment);

bool is_this_host(std::string_view name, const Environment& environment);

}  // namespace roundel::launcher
