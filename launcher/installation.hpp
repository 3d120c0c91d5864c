// What is installed beside this program. Other programs are asked, since this one links neither
// MPI, CUDA nor Python, and has to work when those are broken.
#pragma once

#include "common/environment.hpp"
#include "launcher/input/words.hpp"

namespace roundel::launcher {

/// By name, such as "mpi". "problem" says why there are none.
using Facts = Environment;

/// Imports a module of the package. Throws LaunchError if there is no Python.
Words python_command(std::string_view module, const Environment& environment);

/// From roundel/_installation.py.
Facts ask_python(const Environment& environment);

/// The program that links the runtime, set to use the NCCL that a training script would.
Words doctor_command(const Facts& python);

/// From runtime/doctor/facts.cpp.
Facts ask_runtime(const Facts& python, const Environment& environment);

}  // namespace roundel::launcher
