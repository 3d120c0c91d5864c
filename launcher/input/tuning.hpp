// horovodrun's flags and config keys that only set a variable, or that mean nothing here.
#pragma once

#include <cstdint>
#include <map>

#include "common/environment.hpp"
#include "launcher/input/words.hpp"

namespace roundel::launcher {

/// One row of the table. Immutable.
struct Tuning {
  enum class Type : std::uint8_t {
    kSwitch,
    kInvertedSwitch,  // the variable is 0 for on
    kCount,
    kMebibytes,
    kNumber,
    kFraction,
    kLogLevel,
    kText,
  };

  std::string_view flags;      // comma-separated spellings
  std::string_view off_flags;  // of a switch
  std::string_view key;        // "section.key" in a config file
  std::string_view variable;   // without HOROVOD_
  Type type;
  std::string_view help;           // for one that has an effect
  std::string_view why_ignored{};  // for one that has none
  std::string_view needs{};        // a variable without which this one is not set

  [[nodiscard]] bool is_switch() const {
    return type == Type::kSwitch || type == Type::kInvertedSwitch;
  }
};

std::span<const Tuning> tuning_table();

/// What the user has chosen. A plain value.
class Tunings {
 public:
  /// A switch takes "true" or "false". `name` is how the user wrote it, for messages. It replaces
  /// an earlier choice. Throws BadInput for a bad value.
  void set(const Tuning& tuning, std::string_view value, std::string name);

  [[nodiscard]] Environment variables() const;
  /// A sentence for each reason why some of them have no effect.
  [[nodiscard]] Words notes() const;

 private:
  struct Choice {
    std::string value;  // of the variable
    std::string name;
  };

  std::map<const Tuning*, Choice> choices_;
};

}  // namespace roundel::launcher
