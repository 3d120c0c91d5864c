#include "launcher/experiments/logs.hpp"

#include <fcntl.h>
#include <fmt/format.h>

#include <climits>
#include <fstream>

#include "common/text.hpp"
#include "launcher/errors.hpp"
#include "launcher/experiments/metrics.hpp"

namespace roundel::launcher {

Descriptor create_log(const std::string& path) {
  Descriptor log(open(path.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666));
  if (!log.is_open())
    throw LaunchError(fmt::format("cannot write {}: {}", path, error_text(errno)));
  return log;
}

std::string read_end_of(const std::string& path, int most_mib) {
  const std::streamoff most_bytes = std::streamoff{most_mib} << 20;
  std::ifstream file(path, std::ios::binary | std::ios::ate);
  const std::streamoff size = std::max<std::streamoff>(file.tellg(), 0);
  std::string text(static_cast<std::size_t>(std::min(size, most_bytes)), '\0');
  file.seekg(size - std::ssize(text)).read(text.data(), std::ssize(text));
  if (!file) throw LaunchError(fmt::format("cannot read {}: {}", path, error_text(errno)));
  if (size > most_bytes) text.erase(0, text.find_first_of("\r\n"));
  return text;
}

Pairs metrics_in_log(const std::string& path, const Words& names) {
  constexpr int kMostMiB = 256;
  const Pairs metrics = find_metrics(read_end_of(path), names);
  // A progress bar may have printed much since the last evaluation.
  return metrics.size() < names.size() ? find_metrics(read_end_of(path, kMostMiB), names) : metrics;
}

void set_log_aside(const std::filesystem::path& path) {
  const auto named = [&path](const auto& mark) {
    return std::filesystem::path(path).replace_extension(fmt::format(".{}.log", mark));
  };
  try {
    if (!exists(path)) return;
    int number = 1;
    while (exists(named(number))) ++number;
    if (exists(named("previous"))) rename(named("previous"), named(number));
    rename(path, named("previous"));
  } catch (const std::filesystem::filesystem_error& error) {
    throw LaunchError(
        fmt::format("cannot rename {}: {}", error.path1().native(), error.code().message()));
  }
}

Words StartNotices::paths_in(std::string_view piece) {
  // bindings/roundel/_recovery/archive.py prints this. A rank's prefix or a progress bar may come
  // before it on the line.
  constexpr std::string_view kNotice = "roundel: starting from another run's ";
  unread_ += piece;
  const std::string_view lines = std::string_view(unread_).substr(0, unread_.rfind('\n') + 1);
  Words paths;
  for (std::size_t at = 0; (at = lines.find(kNotice, at)) != std::string_view::npos;) {
    at += kNotice.size();
    paths.emplace_back(lines.substr(at, lines.find_first_of("\r\n", at) - at));
  }
  const std::size_t kept = std::min(unread_.size() - lines.size(), kNotice.size() + PATH_MAX);
  unread_.erase(0, unread_.size() - kept);
  return paths;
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
