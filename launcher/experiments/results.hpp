// A sweep's trials as a table. Pure functions.
#pragma once

#include "launcher/experiments/journal.hpp"

namespace roundel::launcher {

/// The first row has the headings.
using Table = std::vector<Words>;

/// The trial's number, each parameter, each metric, and how it ended.
Table tabulate(const std::vector<Entry>& entries);

/// In columns, with nothing that a terminal would act on.
std::string as_text(const Table& table);
/// RFC 4180. Text that a spreadsheet would run as a formula gets an apostrophe before it.
std::string as_csv(const Table& table);

/// Such as "lr=0.1 depth=3", for a terminal.
std::string as_text(const Pairs& pairs);

}  // namespace roundel::launcher
