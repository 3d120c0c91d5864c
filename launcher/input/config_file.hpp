// horovodrun's YAML file.
#pragma once

#include <cstdint>

#include "launcher/input/tuning.hpp"

namespace roundel::launcher {

enum class Controller : std::uint8_t { kAny, kMpi, kGloo };

/// A plain value.
struct Config {
  Controller controller = Controller::kAny;
  Tunings tunings;
};

/// Throws BadInput, citing `source` and the line, for an unknown key or a bad value.
Config parse_config(const std::string& text, std::string_view source);

}  // namespace roundel::launcher
