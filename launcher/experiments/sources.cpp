#include "launcher/experiments/sources.hpp"

#include <fmt/format.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <deque>
#include <optional>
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

bool has_script_ending(std::string_view name) {
  const std::size_t dot = name.rfind('.');
  return dot != std::string_view::npos && is_listed(name.substr(dot), kScriptEndings);
}

/// Adds the files that `python -m module` runs in `folder`: the module's own, and its packages'.
void add_main_module(Paths& files, const Path& folder, const std::string& module) {
  for (Path path : {folder, folder / "src"}) {
    for (const std::string& part : pieces_of(module + ".__main__", ".")) {
      path /= part;
      for (const Path& file : {path / "__init__.py", Path(path.native() + ".py")})
        files.push_back(file.lexically_normal());
    }
  }
}

bool is_python_or_shell(const Path& file, std::string_view text) {
  return is_listed(file.extension().native(), ".py .sh .bash") || text.starts_with("#!");
}

/// Splits text into terms: runs of the characters that can occur in a path or a dotted name.
Words terms_of(std::string_view text) {
  std::string spaced(text);
  std::ranges::replace_if(
      spaced,
      [](unsigned char one) {
        return one < 0x80 && std::isalnum(one) == 0 && one != '_' && one != '-' && one != '.' &&
               one != '/';
      },
      ' ');
  return pieces_of(std::move(spaced), "");
}

/// Adds each name in a term. For "a/b.c" those are "a", "b.c", "b" and "c".
void add_names_in(std::set<std::string>& names, std::string_view term) {
  if (term.starts_with('-')) term.remove_prefix(1);  // as in ${SCRIPT:-train.py}
  for (const char separator : {'/', '.'}) {
    for (const std::string_view part : split(term, '/')) {
      for (const std::string_view name : split(part, separator)) names.emplace(name);
    }
  }
}

/// Whether `names` has a file's name, or all the terms of one such as "my code".
bool has_name(const std::set<std::string>& names, std::string_view name) {
  return std::ranges::all_of(terms_of(name), [&](auto& term) { return names.contains(term); });
}

/// The words of a Python or shell script, outside its comment lines. The script is not parsed, so
/// no way of writing an import hides it. The price is that a word may name a file by chance.
struct ScriptWords {
  std::set<std::string> names;
  /// The terms that may name a folder of code, as in an import or a `cd`, and their parts. Other
  /// folders are not searched, since scripts often copy themselves to the folder of their results.
  std::set<std::string> places;

  explicit ScriptWords(std::string_view text) {
    if (text.starts_with("\xEF\xBB\xBF")) text.remove_prefix(3);
    std::string code(text);
    std::ranges::replace(code, '\r', '\n');
    std::vector<std::string_view> statements;
    for (const std::string_view line : split(code, '\n')) {
      if (trimmed(line).starts_with('#')) continue;
      for (const std::string_view part : split(line, ';'))
        std::ranges::copy(split(part, '&'), std::back_inserter(statements));
    }
    // Going backwards, `cd $DIR` is seen before the `DIR=code` that it depends on.
    std::for_each(statements.rbegin(), statements.rend(),
                  [this](std::string_view one) { add(one); });
  }

 private:
  void add(std::string_view statement) {
    static const Words kCues = pieces_of(
        "import from importlib.import_module import_module sys.path.insert sys.path.append "
        "PYTHONPATH cd pushd",
        "");
    const Words terms = terms_of(statement);
    const Words assigned = terms_of(statement.substr(0, statement.find('=') + 1));
    const bool says_where = std::ranges::find_first_of(terms, kCues) != terms.end() ||
                            (!assigned.empty() && places.contains(assigned.back()));
    for (auto term = terms.begin(); term != terms.end(); ++term) {
      add_names_in(names, *term);
      if (says_where || has_script_ending(*term) || (term != terms.begin() && term[-1] == "-m")) {
        places.insert(*term);
        add_names_in(places, *term);
      }
    }
  }
};

/// Finds the scripts that one source may import or run. It remembers the folders that it has been
/// led to, and searches all of them for each later script.
class ScriptFinder {
 public:
  explicit ScriptFinder(const Path& source) {
    add_folder(".");
    add_folder("src");
    // These are the packages that `python -m` goes through, and the folder that it runs in.
    Path above;
    for (const Path& part : source.is_relative() ? source.parent_path() : Path())
      add_folder(above /= part);
  }

  /// The scripts that `file` names, in an order that does not depend on where the project is.
  Paths scripts_named_in(const Path& file, std::string_view text) {
    const ScriptWords words(text);
    std::error_code absent;
    const Path beside = file.parent_path();
    add_folder(beside);
    add_folder(canonical(file, absent).parent_path());  // Python imports from a link's target
    for (const Path place : words.places) {
      if (!place.has_parent_path() && place != "..") continue;  // the search below finds it
      const Path folder = has_script_ending(place.native()) ? place.parent_path() : place;
      add_folder(folder);
      add_folder(beside / folder.relative_path());  // as in "$(dirname "$0")/.."
    }
    Paths files;
    // NOLINTNEXTLINE(modernize-loop-convert): the loop adds folders.
    for (std::size_t at = 0; at < folders_.size(); ++at) search(folders_[at], words, files);
    return files;
  }

 private:
  /// A folder, and the sorted names of the scripts and folders in it.
  struct Folder {
    Path path;
    std::set<std::string> scripts{};
    std::set<std::string> folders{};
  };

  void add_folder(const Path& path) {
    std::error_code error;
    const Path real = canonical(path, error);
    if (error || std::ranges::count(folders_, real, &Folder::path) > 0) return;
    Folder& folder = folders_.emplace_back(Folder{real});
    for (std::filesystem::directory_iterator entry(real, error); entry != end(entry);
         entry.increment(error)) {
      std::string name = entry->path().filename();
      if (entry->is_directory(error)) {
        folder.folders.insert(std::move(name));
      } else if (has_script_ending(name)) {
        folder.scripts.insert(std::move(name));
      }
    }
  }

  void search(const Folder& folder, const ScriptWords& words, Paths& files) {
    for (const std::string& name : folder.scripts) {
      const bool is_module =
          name.ends_with(".py") && words.names.contains(name.substr(0, name.size() - 3));
      if (is_module || has_name(words.names, name)) files.push_back(folder.path / name);
    }
    for (const std::string& name : folder.folders) {
      if (!has_name(words.names, name)) continue;
      const Path inner = folder.path / name;
      if (!has_name(words.places, name) && !is_readable_file(inner / "__init__.py")) continue;
      add_folder(inner);
      files.insert(files.end(), {inner / "__init__.py", inner / "__main__.py"});
    }
  }

  std::deque<Folder> folders_;  // a deque, so that adding one moves none
};

/// The 64-bit FNV-1a hash of a file, and of the project's scripts that it may import or run.
std::string digest_of(const Path& source) {
  constexpr off_t kMostHashed = 16 << 20;  // a larger file is known by its size and time
  std::uint64_t hash = 14695981039346656037U;
  std::set<Path> seen;
  std::optional<ScriptFinder> finder;
  for (Paths files{absolute(source)}; !files.empty();) {
    const Path file = std::move(files.back());
    files.pop_back();
    if (!seen.insert(file).second || !is_readable_file(file)) continue;
    struct stat status {};
    stat(file.c_str(), &status);
    const std::string text = status.st_size > kMostHashed
                                 ? fmt::format("{} {}", status.st_size, status.st_mtime)
                                 : read_text_file(file, "trial's source");
    for (const unsigned char byte : text + '\0') hash = (hash ^ byte) * 1099511628211;
    if (!is_python_or_shell(file, text)) continue;
    if (!finder) finder.emplace(source);
    std::ranges::copy(finder->scripts_named_in(file, text), std::back_inserter(files));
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
  Paths folders{""};  // the current folder, and those that the command goes to
  const auto add = [&](const std::string& name) {
    for (const Path& folder : folders) files.push_back(folder / name);
  };
  for (const std::string& word : command) {
    if (names_source(before, word)) add(word);
    // A word may hold several names, as in --config=a.yaml or sh -c 'python train.py'.
    for (const std::string& piece : pieces_of(word, "=,;&|@'\"")) {
      if (names_source(before, piece)) add(piece);
      if (before == "-m") {
        for (const Path& folder : folders) add_main_module(files, folder, piece);
      }
      if (is_listed(before, "cd (cd pushd -C --chdir")) folders.push_back(folders.back() / piece);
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
