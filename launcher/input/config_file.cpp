#include "launcher/input/config_file.hpp"

#include <fmt/format.h>
#include <yaml-cpp/yaml.h>

#include <algorithm>
#include <set>

#include "common/text.hpp"
#include "launcher/errors.hpp"

namespace roundel::launcher {
namespace {

constexpr std::string_view kControllerKey = "controller";

std::string_view section_of(const Tuning& tuning) { return split(tuning.key, '.').front(); }

/// Walks the YAML, and checks each key and value against tuning_table().
class ConfigReader {
 public:
  explicit ConfigReader(std::string_view source) : source_(source) {}

  Config read(const std::string& text) && {
    try {
      for (const YAML::Node& document : YAML::LoadAll(text)) read_section(document, "");
    } catch (const YAML::Exception& error) {
      const bool has_tabs = text.find("\n\t") != std::string::npos;
      fail(error.mark, "this is not YAML: " + error.msg + (has_tabs ? "; indent with spaces" : ""));
    }
    return std::move(config_);
  }

 private:
  [[noreturn]] void fail(const YAML::Mark& mark, std::string_view problem) const {
    throw BadInput(fmt::format("{}:{}: {}", source_, std::max(mark.line, 0) + 1, problem));
  }

  /// Reads one mapping. `section` is empty for the file's top level.
  void read_section(const YAML::Node& node, const std::string& section) {
    if (node.IsNull()) return;
    if (!node.IsMap()) {
      fail(node.Mark(), fmt::format("{} must hold lines of the form `key: value`",
                                    section.empty() ? "the file" : section));
    }
    for (const auto& entry : node) {
      const std::string key = (section.empty() ? "" : section + ".") + entry.first.Scalar();
      if (!seen_.insert(key).second)
        fail(entry.first.Mark(), cited(key) + " is given twice; remove one");
      const auto table = tuning_table();
      if (!key.empty() && std::any_of(table.begin(), table.end(), [&](const Tuning& tuning) {
            return section_of(tuning) == key;
          })) {
        read_section(entry.second, key);
        continue;
      }
      try {
        read_value(key, entry.second);
      } catch (const BadInput& error) {
        fail(entry.first.Mark(), error.what());
      }
    }
  }

  void read_value(const std::string& key, const YAML::Node& value) {
    const auto table = tuning_table();
    const auto tuning = std::find_if(table.begin(), table.end(), [&](const Tuning& one) {
      return !key.empty() && one.key == key;
    });
    if (tuning == table.end() && key != kControllerKey) {
      throw BadInput(fmt::format("there is no key {}{}", cited(key), suggest_key(key)));
    }
    if (value.IsNull()) return;
    if (!value.IsScalar()) throw BadInput(key + " must be a single value");
    if (key == kControllerKey) return read_controller(value.Scalar());
    bool is_on = false;
    if (tuning->is_switch() && YAML::convert<bool>::decode(value, is_on)) {
      config_.tunings.set(*tuning, is_on ? "true" : "false", key);
    } else {
      config_.tunings.set(*tuning, value.Scalar(), key);
    }
  }

  void read_controller(const std::string& name) {
    const std::string word = lower_case(name);
    if (word != "mpi" && word != "gloo") {
      throw BadInput("controller must be mpi or gloo, but is " + cited(name));
    }
    config_.controller = word == "mpi" ? Controller::kMpi : Controller::kGloo;
  }

  static std::string suggest_key(const std::string& key) {
    Words known{std::string(kControllerKey)};
    for (const Tuning& tuning : tuning_table()) {
      if (tuning.key.empty()) continue;
      // The right name in the wrong section, or in none.
      if (split(tuning.key, '.').back() == split(key, '.').back()) {
        return fmt::format("; it belongs, indented, under {}", section_of(tuning));
      }
      known.emplace_back(tuning.key);
      known.emplace_back(section_of(tuning));
    }
    return suggestion(key, known);
  }

  std::string_view source_;
  std::set<std::string> seen_;
  Config config_;
};

}  // namespace

Config parse_config(const std::string& text, std::string_view source) {
  return ConfigReader(source).read(text);
}

}  // namespace roundel::launcher
