// Preloads the library of bind.cpp. The launcher carries it inside, so no installer has to place
// it.
#pragma once

#include "common/environment.hpp"
#include "launcher/system/descriptor.hpp"

namespace roundel::launcher {

/// The library as a file in memory, which other processes can load for as long as this lives.
class LoopbackPreload {
 public:
  LoopbackPreload();

  /// Puts the library first in LD_PRELOAD, and returns the text that was put there.
  std::string add_to(Environment& environment) const;

 private:
  Descriptor file_;
};

}  // namespace roundel::launcher
