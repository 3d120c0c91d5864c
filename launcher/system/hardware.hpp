// This host's GPUs, cores and names.
#pragma once

#include "launcher/plan/layout.hpp"

namespace roundel::launcher {

/// As visible_gpus(), but it asks nvidia-smi where there are no device files.
Words find_gpus(const Environment& environment);

Hardware hardware_of_this_host(const Environment& environment);

/// The names and addresses by which users may refer to this host. Immutable.
class ThisHost {
 public:
  explicit ThisHost(const Environment& environment);

  [[nodiscard]] bool is(std::string_view name) const;
  /// The name to look a host up by, which is the same for all of this host's names.
  [[nodiscard]] std::string key_for(const std::string& name) const {
    return is(name) ? "localhost" : name;
  }

 private:
  Words names_;
};

}  // namespace roundel::launcher
