// This host, as the launcher needs to know it.
#pragma once

#include "launcher/plan/layout.hpp"

namespace roundel::launcher {

/// As visible_gpus(), but it asks nvidia-smi where there are no device files.
Words find_gpus(const Environment& environment);

Shape shape_of_this_host(const Environment& environment);

/// The names and addresses by which users refer to it. Immutable.
class ThisHost {
 public:
  explicit ThisHost(const Environment& environment);

  [[nodiscard]] bool is(std::string_view name) const;

 private:
  Words names_;
};

}  // namespace roundel::launcher
