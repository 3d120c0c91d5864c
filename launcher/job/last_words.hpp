// The line with which a failing rank explained itself, which the others' output soon buries.
#pragma once

#include "launcher/system/process.hpp"

namespace roundel::launcher {

/// A plain value.
class LastWords {
 public:
  explicit LastWords(int ranks) : tails_(ranks) {}

  /// `text` is from the rank's standard error.
  void hear(int rank, std::string_view text, Time time);
  void end(int rank, Exit exit, Time time);
  /// A sentence, or nothing if it was silent towards its end or had no chance to speak.
  [[nodiscard]] std::string of(int rank) const;

 private:
  struct Tail {
    std::string text;
    Time written_at{};
    Time ended_at = kNever;
  };

  std::vector<Tail> tails_;
};

}  // namespace roundel::launcher
