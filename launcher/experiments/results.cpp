#include "launcher/experiments/results.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "common/text.hpp"
#include "launcher/experiments/metrics.hpp"

namespace roundel::launcher {
namespace {

void add_names(Words& names, const Pairs& pairs) {
  for (const auto& pair : pairs) {
    if (std::ranges::count(names, pair.first) == 0) names.push_back(pair.first);
  }
}

void add_values(Words& row, const Words& names, const Pairs& pairs) {
  for (const std::string& name : names) {
    const auto pair = std::ranges::find(pairs, name, &Pairs::value_type::first);
    row.push_back(pair == pairs.end() ? "" : pair->second);
  }
}

std::string csv_cell(std::string text) {
  const bool is_formula = trimmed(text).find_first_of("=+-@") == 0 && !is_number(text);
  if (is_formula || text.find_first_of("\t\r") == 0) text.insert(0, "'");
  if (text.find_first_of(",;\"\r\n\t") == std::string::npos) return text;
  return fmt::format("\"{}\"", fmt::join(split(text, '"'), "\"\""));
}

}  // namespace

Table tabulate(const std::vector<TrialRecord>& entries) {
  Words parameters;
  Words metrics;
  for (const TrialRecord& entry : entries) {
    add_names(parameters, entry.trial.parameters);
    if (entry.end) add_names(metrics, entry.end->metrics);
  }
  const bool has_outside_start =
      std::ranges::any_of(entries, [](auto& entry) { return !entry.started_from.empty(); });
  Words closing{"outcome", "seconds", "host"};
  if (has_outside_start) closing.emplace_back("started from");
  Words headings{"trial"};
  for (const auto& [names, mark] : {std::pair(parameters, " (set)"), {metrics, " (printed)"}}) {
    for (std::string name : names) {
      while (std::ranges::count(headings, name) + std::ranges::count(closing, name) > 0)
        name += mark;
      headings.push_back(std::move(name));
    }
  }
  headings.insert(headings.end(), closing.begin(), closing.end());

  Table table{headings};
  for (const TrialRecord& entry : entries) {
    const std::optional<TrialEnd>& end = entry.end;
    Words& row = table.emplace_back(Words{std::to_string(entry.number)});
    add_values(row, parameters, entry.trial.parameters);
    add_values(row, metrics, end ? end->metrics : Pairs());
    if (end) {
      row.insert(row.end(),
                 {end->status == 0 ? "finished" : fmt::format("failed with {}", end->status),
                  fmt::format("{:.1f}", end->seconds), end->host});
    } else {
      row.insert(row.end(), {"unfinished", "", ""});
    }
    if (has_outside_start) row.push_back(fmt::format("{}", fmt::join(entry.started_from, ", ")));
  }
  return table;
}

std::string without_controls(std::string_view text) {
  std::string shown;
  for (const unsigned char character : text) {
    shown += std::iscntrl(character) == 0 ? std::string(1, static_cast<char>(character))
                                          : fmt::format("\\x{:02x}", character);
  }
  return shown;
}

std::string as_text(const Table& table) {
  Table shown = table;
  for (Words& row : shown) std::ranges::transform(row, row.begin(), without_controls);
  return in_columns(shown);
}

std::string as_csv(const Table& table) {
  std::string text;
  for (Words row : table) {
    for (std::string& cell : row) cell = csv_cell(std::move(cell));
    text += fmt::format("{}\r\n", fmt::join(row, ","));
  }
  return text;
}

std::string as_text(const Pairs& pairs) {
  Words words;
  for (const auto& [name, value] : pairs) words.push_back(fmt::format("{}={}", name, value));
  return without_controls(fmt::format("{}", fmt::join(words, " ")));
}

}  // namespace roundel::launcher
