#include "launcher/input/spelling.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <map>
#include <optional>

#include "launcher/errors.hpp"

namespace roundel::launcher {
namespace {

/// The full name that a spelling stands for, and how many values that flag takes.
struct FoundFlag {
  std::string name;
  int values;
};

std::optional<FoundFlag> find_flag(std::string name, std::span<const FlagSpelling> flags) {
  if (name.starts_with("--")) std::ranges::replace(name, '_', '-');  // torchrun takes either
  for (const auto& [alias, full_name] : kSingleDashAliases) {
    if (name == alias) name = full_name;
  }
  std::map<const FlagSpelling*, std::string> longer;
  for (const FlagSpelling& flag : flags) {
    for (const std::string& known : flag.names) {
      if (known == name) return FoundFlag{known, flag.values};
      if (flag.has_abbreviations && name.size() > 2 && known.starts_with(name))
        longer.try_emplace(&flag, known);
    }
  }
  if (longer.empty()) return {};
  if (longer.size() == 1) return FoundFlag{longer.begin()->second, longer.begin()->first->values};
  Words names;
  for (const auto& [flag, known] : longer) names.push_back(known);
  throw BadInput(
      fmt::format("{} could be any of {}; write the flag in full", name, fmt::join(names, ", ")));
}

[[noreturn]] void refuse_flag(const std::string& name, std::span<const FlagSpelling> flags) {
  Words known;
  for (const FlagSpelling& flag : flags) {
    known.insert(known.end(), flag.names.begin(), flag.names.end());
  }
  known.emplace_back("-np");
  const std::string hint = suggestion(name, known);
  throw BadInput(fmt::format(
      "there is no flag {}{}", cited(name),
      hint.empty()
          ? ". If it is for your program, put it after the command. --help lists Roundel's flags"
          : hint));
}

}  // namespace

CommandLine respell(const Words& arguments, std::span<const FlagSpelling> flags) {
  CommandLine line;
  auto next = arguments.begin();
  while (next != arguments.end() && next->size() > 1 && next->front() == '-') {
    const std::string& word = *next++;
    if (word == "--") break;
    const std::size_t equals = word.find('=');
    const std::string name = word.substr(0, equals);
    std::optional<FoundFlag> flag = find_flag(name, flags);
    Words values;
    if (flag && equals != std::string::npos) values.push_back(word.substr(equals + 1));
    if (!flag && word[1] != '-') {  // a short flag with its value attached, as in -p22
      flag = find_flag(word.substr(0, 2), flags);
      values.push_back(word.substr(word.starts_with("-np") ? 3 : 2));
      if (flag && flag->values != 1) flag.reset();
    }
    if (!flag) refuse_flag(name, flags);
    const auto wanted = static_cast<std::size_t>(flag->values);
    while (values.size() < wanted && next != arguments.end()) values.push_back(*next++);
    if (values.size() != wanted) {
      throw BadInput(fmt::format("{} takes {} value{}", name,
                                 wanted == 0 ? "no" : std::to_string(wanted),
                                 wanted > 1 ? "s" : ""));
    }
    line.flags.push_back(flag->name);
    line.flags.insert(line.flags.end(), values.begin(), values.end());
  }
  line.command.assign(next, arguments.end());
  return line;
}

}  // namespace roundel::launcher
