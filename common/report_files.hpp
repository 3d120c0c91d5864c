// The two files of a report: the page that the user names, and the JSON beside it.
#pragma once

#include <filesystem>
#include <span>
#include <string>

namespace roundel {

/// The absolute paths of a report's HTML page and of its JSON data. A plain value.
struct ReportFiles {
  /// How the JSON of every report begins, that of `roundel scale` included.
  static constexpr std::string_view kOpening = R"({"format": "roundel-)";

  explicit ReportFiles(const std::filesystem::path& page_path);

  /// Why the files cannot be written, or empty. JSON that is not a report's is never replaced.
  [[nodiscard]] std::string problem() const;

  std::filesystem::path page;
  std::filesystem::path data;
};

/// Replaces a file atomically: readers see all of the old text or all of the new. If it returns
/// false, errno says why.
bool replace_file(const std::filesystem::path& path, std::string_view text);
/// The same for a text that is too long to be worth joining in memory.
bool replace_file(const std::filesystem::path& path, std::span<const std::string_view> pieces);

}  // namespace roundel
