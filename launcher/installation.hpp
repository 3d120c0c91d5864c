// Finds out what is installed beside this program. It asks other programs, since the launcher links
// none of MPI, CUDA and Python, and has to work when those are broken.
#pragma once

#include "common/environment.hpp"
#include "launcher/input/words.hpp"

namespace roundel::launcher {

/// Facts about the installation by name, such as "mpi". If there are none, "problem" says why.
using Facts = Environment;

/// The Python of this installation. Throws LaunchError if there is none.
std::string own_python(const Environment& environment);

/// A command that imports a module of the roundel package. Throws LaunchError if there is no
/// Python.
Words python_command(std::string_view module, const Environment& environment);

/// The facts that roundel/_installation.py prints.
Facts ask_python(const Environment& environment);

/// The command for roundel-doctor, which links the runtime. It is set to use the NCCL that a
/// training script would.
Words doctor_command(const Facts& python);

/// The facts that runtime/doctor/main.cpp prints.
Facts ask_runtime(const Facts& python, const Environment& environment);
/// Only the facts about MPI, which are quicker to get.
Facts ask_about_mpi(const Environment& environment);

/// Whether a job's `command` may call MPI by itself. Only two are known not to: a Python that has
/// no mpi4py, and a sweep's worker.
bool may_call_mpi(const Words& command, const Environment& environment);

}  // namespace roundel::launcher
