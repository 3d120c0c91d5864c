// `roundel --check-build`: what this installation supports.
#pragma once

#include <string>

namespace roundel::launcher {

/// The text to print: Horovod's three checklists, the versions, and why each unticked item is
/// unavailable.
std::string check_build(bool as_json);

}  // namespace roundel::launcher
