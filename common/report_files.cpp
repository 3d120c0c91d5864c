#include "common/report_files.hpp"

#include <fmt/format.h>
#include <unistd.h>

#include <cstdio>
#include <fstream>
#include <system_error>

#include "common/text.hpp"

namespace roundel {

ReportFiles::ReportFiles(const std::filesystem::path& page_path) {
  std::error_code no_current_folder;
  page = absolute(page_path, no_current_folder);
  data = std::filesystem::path(page).replace_extension(".json");
}

std::string ReportFiles::problem() const {
  const std::string extension = lower_case(page.extension().native());
  if (extension != ".html" && extension != ".htm") return "its name must end in .html";
  if (access(page.parent_path().c_str(), W_OK | X_OK) != 0) {
    return fmt::format("cannot write in {}: {}", page.parent_path().native(), error_text(errno));
  }
  std::error_code absent;
  if (is_directory(page, absent)) return "that is a folder";
  std::string opening(kOpening.size(), '\0');
  std::ifstream(data).read(opening.data(), std::ssize(opening));
  if (!exists(data, absent) || file_size(data, absent) == 0 || opening == kOpening) return {};
  return fmt::format(
      "its data would replace {}, which is not a Roundel report; choose another name",
      data.native());
}

bool replace_file(const std::filesystem::path& path, std::string_view text) {
  return replace_file(path, std::span(&text, 1));
}

bool replace_file(const std::filesystem::path& path, std::span<const std::string_view> pieces) {
  const std::string draft = path.native() + ".part";
  std::ofstream file(draft, std::ios::binary);
  for (const std::string_view piece : pieces) file << piece;
  file.close();
  if (file && std::rename(draft.c_str(), path.c_str()) == 0) return true;
  const int reason = errno;
  unlink(draft.c_str());
  errno = reason;
  return false;
}

}  // namespace roundel
