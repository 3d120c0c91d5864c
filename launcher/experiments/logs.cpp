#include "launcher/experiments/logs.hpp"

#include <fstream>

#include "common/text.hpp"

namespace roundel::launcher {

std::string read_end_of(const std::string& path) {
  constexpr std::streamoff kMostBytes = 1 << 20;
  std::ifstream file(path, std::ios::binary | std::ios::ate);
  const std::streamoff size = std::max<std::streamoff>(file.tellg(), 0);
  std::string text(static_cast<std::size_t>(std::min(size, kMostBytes)), '\0');
  file.seekg(size - std::ssize(text)).read(text.data(), std::ssize(text));
  if (size > kMostBytes) text.erase(0, text.find_first_of("\r\n"));
  return text;
}

std::string_view error_line_in(std::string_view output) {
  std::vector<std::string_view> lines = split(trimmed(output), '\n');
  // The last line is the launcher's. It includes the rank's error only if the rank had peers. If it
  // has just the exit status, the line before it says more.
  const std::string_view last = lines.back();
  const bool has_only_status = last.starts_with("roundel: rank ") &&
                               last.rfind(':') == last.find(':') &&
                               last.find(" exited with ") != std::string_view::npos;
  return has_only_status && lines.size() > 1 ? lines[lines.size() - 2] : last;
}

}  // namespace roundel::launcher
