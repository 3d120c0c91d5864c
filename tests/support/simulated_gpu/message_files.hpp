// The simulated NCCL sends its messages as files, so that one simulation serves both ranks that are
// threads and ranks that are processes.
#pragma once

#include <filesystem>
#include <fstream>
#include <optional>
#include <sstream>
#include <string>

namespace roundel::test {

/// Writes a file so that readers see all of it or none.
inline void write_atomically(const std::filesystem::path& path, const std::string& text) {
  const std::string draft = path.string() + ".draft";
  std::ofstream(draft, std::ios::binary) << text;
  std::filesystem::rename(draft, path);
}

inline std::optional<std::string> read_if_exists(const std::filesystem::path& path) {
  const std::ifstream file(path, std::ios::binary);
  if (!file) return std::nullopt;
  std::ostringstream text;
  text << file.rdbuf();
  return std::move(text).str();
}

}  // namespace roundel::test
