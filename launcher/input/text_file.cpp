#include "launcher/input/text_file.hpp"

#include <fmt/format.h>

#include <array>
#include <fstream>

#include "common/text.hpp"
#include "launcher/errors.hpp"
#include "launcher/system/descriptor.hpp"

namespace roundel::launcher {

std::string read_text_file(const std::string& path, std::string_view kind, std::size_t most_mib) {
  std::ifstream file(path, std::ios::binary);
  std::string text;
  std::array<char, 65536> block{};
  while (file.read(block.data(), block.size()) || file.gcount() > 0) {
    text.append(block.data(), static_cast<std::size_t>(file.gcount()));
    if (text.size() > most_mib << 20) {
      throw BadInput(fmt::format("the {} {} is over the limit of {} MiB", kind, path, most_mib));
    }
  }
  if (!file.eof()) {
    throw BadInput(fmt::format("cannot read the {} {}: {}", kind, path, error_text(errno)));
  }
  return text;
}

std::vector<std::string_view> lines_of(std::string_view text, std::string_view source) {
  constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";
  std::vector<std::string_view> lines;
  while (!text.empty()) {
    std::string_view& line = lines.emplace_back(text.substr(0, text.find_first_of("\r\n")));
    text.remove_prefix(line.size());
    text.remove_prefix(text.starts_with("\r\n") ? 2 : std::min<std::size_t>(text.size(), 1));
    // Files that were concatenated have a mark at the start of each part.
    if (line.starts_with(kByteOrderMark)) line.remove_prefix(kByteOrderMark.size());
    if (line.find('\0') != std::string_view::npos) {
      throw BadInput(
          fmt::format("{}:{}: this is not plain text; save the file as UTF-8, not UTF-16", source,
                      lines.size()));
    }
  }
  return lines;
}

}  // namespace roundel::launcher
