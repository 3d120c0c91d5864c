// `roundel --check-build`: what this installation supports.
#pragma once

#include <string>

namespace roundel::launcher {

/// The text to print: Horovod's three checklists, then versions, then the reason for each empty
/// box.
std::string check_build(bool as_json);

}  // namespace roundel::launcher
