// Messages as files, so that one simulation serves ranks that are threads and ranks that are
// processes.
#pragma once

#include <filesystem>
#include <fstream>
#include <optional>
#include <sstream>
#include <string>

namespace roundel::test {

/// The letter appears whole or not at all.
inline void post(const std::filesystem::path& letter, const std::string& text) {
  const std::string draft = letter.string() + ".draft";
  std::ofstream(draft, std::ios::binary) << text;
  std::filesystem::rename(draft, letter);
}

inline std::optional<std::string> read_if_posted(const std::filesystem::path& letter) {
  const std::ifstream file(letter, std::ios::binary);
  if (!file) return std::nullopt;
  std::ostringstream text;
  text << file.rdbuf();
  return std::move(text).str();
}

}  // namespace roundel::test
