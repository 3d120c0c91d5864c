// Tuning flags: those that only set an environment variable for the ranks, each with its key in the
// config file. The table also holds horovodrun's flags that have no effect in Roundel.
#pragma once

#include <cstdint>
#include <map>

#include "common/environment.hpp"
#include "launcher/input/words.hpp"

namespace roundel::launcher {

/// One of those flags, with its config key and its variable. Immutable.
struct Tuning {
  /// The kind of value that the flag takes.
  enum class Type : std::uint8_t {
    kSwitch,
    kInvertedSwitch,  // the variable is 0 for on
    kCount,
    kMebibytes,
    kNumber,
    kFraction,
    kChoice,  // one of the words of its setting
    kText,
  };

  std::string_view flags;      // comma-separated spellings
  std::string_view off_flags;  // of a switch
  std::string_view key;        // "section.key" in a config file
  std::string_view variable;   // without HOROVOD_
  Type type;
  std::string_view help;           // for a flag that has an effect
  std::string_view why_ignored{};  // for a flag that has none
  std::string_view needs{};        // a variable without which this one is not set

  [[nodiscard]] bool is_switch() const {
    return type == Type::kSwitch || type == Type::kInvertedSwitch;
  }
};

std::span<const Tuning> tuning_table();

/// The values that the user has given to those flags and keys. A plain value.
class Tunings {
 public:
  /// Records a value, in place of any earlier one. A switch takes "true" or "false". `name` is how
  /// the user wrote the flag or key, for messages. Throws BadInput for a bad value.
  void set(const Tuning& tuning, std::string_view value, std::string name);

  [[nodiscard]] Environment variables() const;
  /// Messages that name the flags which have no effect, one for each reason.
  [[nodiscard]] Words notes() const;

 private:
  /// A value, and the flag or key that gave it.
  struct Choice {
    std::string value;  // of the variable
    std::string name;
  };

  std::map<const Tuning*, Choice> choices_;
};

}  // namespace roundel::launcher
