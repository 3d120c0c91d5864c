// Parses horovodrun's YAML file, which --config-file names.
#pragma once

#include <cstdint>

#include "launcher/input/tuning.hpp"

namespace roundel::launcher {

/// The value of the file's `controller` key.
enum class Controller : std::uint8_t { kAny, kMpi, kGloo };

/// What a config file sets. A plain value.
struct Config {
  Controller controller = Controller::kAny;
  Tunings tunings;
};

/// Throws BadInput, citing `source` and the line, for an unknown key or a bad value.
Config parse_config(const std::string& text, std::string_view source);

}  // namespace roundel::launcher
