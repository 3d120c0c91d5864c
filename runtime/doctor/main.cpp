// roundel-doctor: the half of `roundel doctor` and `roundel --check-build` that links the runtime.
// The launcher starts it.
#include <dlfcn.h>

#include <cstdio>
#include <cstdlib>

#include "runtime/api/instance.hpp"
#include "runtime/doctor/checkup.hpp"
#include "runtime/doctor/facts.hpp"

namespace roundel::doctor {
namespace {

int obey(const std::vector<std::string>& arguments) {
  constexpr std::string_view kNccl = "--nccl=";
  const Environment environment = current_environment();
  for (const std::string& argument : arguments) {
    if (argument == "--facts")
      return std::fputs(list_facts(environment).c_str(), stdout) < 0 ? 1 : 0;
    if (!argument.starts_with(kNccl))
      throw UsageError("this program is for `roundel doctor` to start");
    // Load NCCL as importing PyTorch would. If that fails, the runtime's own search says why.
    dlopen(argument.c_str() + kNccl.size(), RTLD_NOW);
  }
  // The warnings are printed later, as findings.
  if (!environment.contains("HOROVOD_LOG_LEVEL")) {
    setenv("ROUNDEL_LOG_LEVEL", "error", 0);  // NOLINT(concurrency-mt-unsafe): one thread so far
  }
  instance::start();
  return check_up(*instance::get(), environment) ? 0 : 1;
}

}  // namespace
}  // namespace roundel::doctor

int main(int count, char** arguments) {
  try {
    return roundel::doctor::obey({arguments + 1, arguments + count});
  } catch (const std::exception& error) {
    std::fprintf(stderr, "roundel doctor: %s\n", error.what());
    return 1;
  }
}
