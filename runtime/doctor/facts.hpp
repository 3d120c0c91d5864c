// What `roundel --check-build` can learn only from a program that links the runtime.
#pragma once

#include <string>

#include "common/environment.hpp"

namespace roundel::doctor {

/// Lists what `roundel --check-build` can learn only from a program that links the runtime, as
/// lines of the form name=value. It starts neither MPI nor a CUDA context.
std::string list_facts(const Environment& environment);

/// Whether the host seems to have a GPU, even if CUDA cannot use it.
bool expects_gpu(const Environment& environment);

}  // namespace roundel::doctor
