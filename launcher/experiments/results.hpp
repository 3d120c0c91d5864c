// A sweep's trials as a table. Pure functions.
#pragma once

#include "launcher/experiments/sweep_state.hpp"

namespace roundel::launcher {

/// Rows of cells. The first row has the headings.
using Table = std::vector<Words>;

/// Makes a row for each trial: its number, each parameter, each metric, and how it ended. If any
/// trial started from another run's file, a last column names those files.
Table tabulate(const std::vector<TrialRecord>& entries);

/// The text with control characters escaped, so that it is safe to show on a terminal.
std::string without_controls(std::string_view text);

/// The table in columns, with control characters escaped.
std::string as_text(const Table& table);
/// The table as CSV, by RFC 4180. Text that a spreadsheet would run as a formula gets an apostrophe
/// before it.
std::string as_csv(const Table& table);

/// The pairs as in "lr=0.1 depth=3", with control characters escaped.
std::string as_text(const Pairs& pairs);

}  // namespace roundel::launcher
