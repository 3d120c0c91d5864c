#include "launcher/input/text_file.hpp"

#include <fmt/format.h>

#include <array>
#include <fstream>

#include "launcher/errors.hpp"
#include "launcher/system/descriptor.hpp"

namespace roundel::launcher {

std::string read_text_file(const std::string& path, std::string_view kind) {
  constexpr std::size_t kMostMiB = 64;
  std::ifstream file(path, std::ios::binary);
  std::string text;
  std::array<char, 65536> block{};
  while (file.read(block.data(), block.size()) || file.gcount() > 0) {
    text.append(block.data(), static_cast<std::size_t>(file.gcount()));
    if (text.size() > kMostMiB << 20) {
      throw BadInput(fmt::format("the {} {} is over the limit of {} MiB", kind, path, kMostMiB));
    }
  }
  if (!file.eof()) {
    throw BadInput(fmt::format("cannot read the {} {}: {}", kind, path, error_text(errno)));
  }
  return text;
}

}  // namespace roundel::launcher
