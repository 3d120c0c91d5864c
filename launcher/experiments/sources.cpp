#include "launcher/experiments/sources.hpp"

#include <fmt/format.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <set>

#include "common/text.hpp"
#include "launcher/input/text_file.hpp"

namespace roundel::launcher {
namespace {

using Path = std::filesystem::path;
using Paths = std::vector<Path>;

constexpr std::string_view kScriptEndings = ".py .ipynb .sh .bash .r .R .jl .lua .pl .rb .js .m";

bool is_readable_file(const Path& path) {
  std::error_code absent;
  return is_regular_file(path, absent) && access(path.c_str(), R_OK) == 0;
}

bool is_listed(std::string_view word, std::string_view list) {
  return std::ranges::count(words_of(list), word) > 0;
}

/// Splits at blanks and at each of `separators`.
Words pieces_of(std::string text, std::string_view separators) {
  for (const char separator : separators) std::ranges::replace(text, separator, ' ');
  const std::vector<std::string_view> pieces = words_of(text);
  return {pieces.begin(), pieces.end()};
}

/// Adds the files that importing `module` from `folder` runs: its own, and its packages'.
void add_module(Paths& files, Path folder, std::string_view module) {
  for (const std::string& part : pieces_of(std::string(module), ".")) {
    folder /= part;
    for (const Path& file : {folder / "__init__.py", Path(folder.native() + ".py")}) {
      if (is_readable_file(file)) files.push_back(file.lexically_normal());
    }
  }
}

/// Adds the files that `python -m module` runs.
void add_main_module(Paths& files, const std::string& module) {
  for (const char* root : {"", "src"}) add_module(files, root, module + ".__main__");
}

/// The modules that Python source may import. "from a import b" gives "a.b", as b may be a module.
Words imports_in(std::string_view source) {
  Words modules;
  std::string statement;
  for (const std::string_view line : split(source, '\n')) {
    const std::string_view code = trimmed(line.substr(0, line.find('#')));
    if (statement.empty() && !code.starts_with("import ") && !code.starts_with("from ")) continue;
    statement.append(code).append(" ");
    const bool is_in_brackets =
        statement.find("import (") != std::string::npos && statement.find(')') == std::string::npos;
    if (is_in_brackets || code.ends_with('\\')) continue;
    const Words words = pieces_of(std::exchange(statement, {}), ",;()\\");
    const bool is_from = words[0] == "from";
    if (is_from && (words.size() < 3 || words[2] != "import")) continue;  // prose in a docstring
    const std::string package = !is_from ? "" : words[1] + (words[1].ends_with('.') ? "" : ".");
    for (std::size_t at = is_from ? 3 : 1; at < words.size(); ++at)
      modules.push_back(package + words[at]);
  }
  return modules;
}

/// Adds the files that `file` imports from its own package, or from one of `roots`.
void add_imports(Paths& files, const Path& file, std::string_view source, const Paths& roots) {
  for (const std::string& module : imports_in(source)) {
    const std::size_t dots = std::min(module.find_first_not_of('.'), module.size());
    Path package = file.parent_path();
    for (std::size_t level = 1; level < dots; ++level) package /= "..";
    for (const Path& root : dots > 0 ? Paths{package} : roots) add_module(files, root, module);
  }
}

bool is_shell_script(const Path& file, std::string_view text) {
  const std::string_view first_line = trimmed(text.substr(0, text.find('\n')));
  return file.extension() == ".sh" || file.extension() == ".bash" ||
         (first_line.starts_with("#!") && first_line.find("sh") != std::string_view::npos);
}

/// The scripts that a shell script names, and the modules that it gives to -m. Each is looked for
/// in the current folder and beside the script.
Paths scripts_named_in(const Path& file, std::string_view text) {
  Paths files;
  for (const std::string_view line : split(text, '\n')) {
    if (trimmed(line).starts_with('#')) continue;
    std::string before;
    for (const std::string& word : pieces_of(std::string(line), "=;&|()'\"")) {
      if (before == "-m") add_main_module(files, word);
      before = word;
      if (!is_listed(Path(word).extension().native(), kScriptEndings)) continue;
      const Path path =
          is_readable_file(word) ? Path(word) : file.parent_path() / Path(word).filename();
      if (is_readable_file(path)) files.push_back(path.lexically_normal());
    }
  }
  return files;
}

/// The 64-bit FNV-1a hash of a file, and of the project's files that it imports or runs.
std::string digest_of(const Path& source) {
  constexpr off_t kMostHashed = 16 << 20;  // a larger file is known by its size and time
  std::uint64_t hash = 14695981039346656037U;
  std::set<Path> seen;
  Paths roots{source.parent_path(), "", "src"};
  for (Paths files{source}; !files.empty();) {
    const Path file = std::move(files.back());
    files.pop_back();
    if (!seen.insert(file).second) continue;
    struct stat status {};
    stat(file.c_str(), &status);
    const std::string text = status.st_size > kMostHashed
                                 ? fmt::format("{} {}", status.st_size, status.st_mtime)
                                 : read_text_file(file, "trial's source");
    for (const unsigned char byte : text + '\0') hash = (hash ^ byte) * 1099511628211;
    if (is_shell_script(file, text)) {
      for (const Path& script : scripts_named_in(file, text)) {
        files.push_back(script);
        roots.push_back(script.parent_path());
      }
    } else if (file.extension() == ".py" || text.starts_with("#!")) {
      add_imports(files, file, text, roots);
    }
  }
  return fmt::format("{:016x}", hash);
}

/// Whether `word`, which follows `before` in a command, names a script or a configuration file, and
/// not data or an output.
bool names_source(const std::string& before, const std::string& word) {
  const std::string flag = before.starts_with('-') ? before : "";
  const auto has_part_in = [](const std::string& text, std::string_view list) {
    return std::ranges::any_of(pieces_of(lower_case(text), "-_./"),
                               [&](const std::string& part) { return is_listed(part, list); });
  };
  const std::string extension = lower_case(Path(word).extension().native());
  if (before.ends_with('>')) return false;
  if (extension == ".py" || extension == ".sh") return true;  // even after a switch, such as -O
  if (has_part_in(flag, "o out outfile output save dump export log metrics report result results"))
    return false;
  if (is_listed(extension, kScriptEndings) ||
      is_listed(extension, ".yaml .yml .toml .ini .cfg .conf .gin .jsonnet") ||
      is_listed(Path(before).filename().native(), "sh bash zsh python python3")) {
    return true;
  }
  // Data and results are often JSON or text too, so these count only if they are called settings.
  return is_listed(extension, ".json .txt") &&
         has_part_in(flag + " " + word,
                     "config configs conf cfg settings params hparams args deepspeed");
}

/// The paths in a command that are sources if they exist.
Paths sources_named_in(const Words& command) {
  Paths files;
  // A program that is given by its path is the user's own, unless it is an environment's Python.
  const Path program = command.front();
  if (program.has_parent_path() && !program.filename().native().starts_with("python"))
    files.push_back(program);
  std::string before;
  for (const std::string& word : command) {
    if (names_source(before, word)) files.emplace_back(word);
    // A word may hold several names, as in --config=a.yaml or sh -c 'python train.py'.
    for (const std::string& piece : pieces_of(word, "=,;&|@'\"")) {
      if (names_source(before, piece)) files.emplace_back(piece);
      if (before == "-m") add_main_module(files, piece);
      before = piece;
    }
  }
  return files;
}

}  // namespace

Sources SourceReader::read(const Words& command) {
  Sources sources;
  for (const Path& file : sources_named_in(command)) {
    if (!known_.contains(file)) known_[file] = is_readable_file(file) ? digest_of(file) : "";
    if (!known_[file].empty()) sources[file] = known_[file];
  }
  return sources;
}

std::string changed_source(const Sources& earlier, const Sources& current) {
  for (const auto& [path, digest] : earlier) {
    if (!current.contains(path)) return path;
    if (current.at(path) != digest)
      return is_listed(Path(path).extension().native(), ".py .sh")
                 ? path + " (or a script that it uses)"
                 : path;
  }
  return {};
}

}  // namespace roundel::launcher
