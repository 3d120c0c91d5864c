// Helpers that the launcher's tests share.
#pragma once

#include <doctest/doctest.h>

#include <random>

#include "launcher/errors.hpp"
#include "launcher/input/command_line.hpp"

namespace roundel::launcher {

inline Options options_from(std::string_view line) {
  return parse_options("run", split_shell_words(line));
}

/// Seeded choices for property tests. One thread at a time.
class Rng {
 public:
  explicit Rng(unsigned seed) : engine_(seed) {}

  int from(int least, int most) { return std::uniform_int_distribution(least, most)(engine_); }
  std::string one_of(const Words& choices) {
    return choices[from(0, static_cast<int>(choices.size()) - 1)];
  }
  /// Up to `most` of the pieces, joined.
  std::string concatenation(const Words& pieces, int most) {
    std::string text;
    for (int left = from(0, most); left > 0; --left) text += one_of(pieces);
    return text;
  }

 private:
  std::mt19937 engine_;
};

}  // namespace roundel::launcher

#define CHECK_REFUSED(call, text) \
  CHECK_THROWS_WITH_AS(call, doctest::Contains(text), roundel::launcher::BadInput)
