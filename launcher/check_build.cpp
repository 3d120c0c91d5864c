#include "launcher/check_build.hpp"

#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "common/mpi_search.hpp"
#include "common/text.hpp"
#include "launcher/errors.hpp"
#include "launcher/installation.hpp"
#include "launcher/plan/mpi_launcher.hpp"
#include "launcher/system/process.hpp"

namespace roundel::launcher {
namespace {

/// One checkbox. It is ticked if `why_empty` is empty.
struct Box {
  std::string name;
  std::string why_empty;
};

/// A list of checkboxes, with its title in the text and its key in the JSON.
struct Checklist {
  std::string title;
  std::string key;
  std::vector<Box> boxes;
};

/// Everything that --check-build prints.
struct BuildReport {
  std::vector<Checklist> checklists;
  std::vector<std::pair<std::string, std::string>> versions;  // empty for what is absent
  std::string mpi_library;
  std::string mpi_reason;  // why that one is taken
  std::string simd;
  Words notes;
};

/// Returns `one`, or `other` if `one` is empty.
std::string either(std::string_view one, std::string_view other) {
  return std::string(one.empty() ? other : one);
}

BuildReport inspect_build() {
  const Environment environment = current_environment();
  const Facts python = ask_python(environment);
  const Facts runtime = ask_runtime(python, environment);
  const auto fact = [](const Facts& facts, const char* name) {
    return std::string(value_of(facts, name));
  };
  BuildReport report;
  MpiLauncher mpirun;
  try {
    if (!find_mpiruns(environment, own_path()).empty()) mpirun = find_mpirun(environment);
  } catch (const LaunchError& error) {
    mpirun.note = error.what();
  }
  for (const std::string& note : {mpirun.note, fact(runtime, "gpu_problem")}) {
    if (!note.empty()) report.notes.push_back(note);
  }

  const auto framework = [&](const char* name, const std::string& package) {
    return Box{name, either(fact(python, "problem"), value_of(python, package + "_problem"))};
  };
  const std::string problem = fact(runtime, "problem");
  const Box mpi{"MPI", runtime.contains("mpi_problem")
                           ? "a job on one host needs no MPI, but " + fact(runtime, "mpi_problem")
                           : problem};
  const Box gloo{"Gloo", "Roundel uses shared memory within a host, and MPI between hosts"};
  report.checklists = {{"Frameworks",
                        "frameworks",
                        {framework("TensorFlow", "tensorflow"),
                         framework("PyTorch", "torch"),
                         {"MXNet", "it has been retired, and Roundel has no bindings for it"},
                         framework("Keras", "keras"),
                         framework("JAX", "jax")}},
                       {"Controllers", "controllers", {mpi, gloo}},
                       {"Tensor Operations",
                        "tensor_operations",
                        {{"NCCL", either(problem, fact(runtime, "nccl_problem"))},
                         {"DDL", "Roundel has no back end for IBM's DDL"},
                         {"CCL", "Roundel has no back end for oneCCL"},
                         mpi,
                         gloo}}};
  report.versions = {{"Python", fact(python, "python")},
                     {"TensorFlow", fact(python, "tensorflow")},
                     {"PyTorch", fact(python, "torch")},
                     {"Keras", fact(python, "keras")},
                     {"JAX", fact(python, "jax")},
                     {"MPI", fact(runtime, "mpi")},
                     {"mpirun", mpirun.version},
                     {"CUDA", fact(runtime, "cuda")},
                     {"GPU architectures", fact(runtime, "architectures")},
                     {"CUDA of the driver", fact(runtime, "driver")},
                     {"NCCL", fact(runtime, "nccl")}};
  report.mpi_library = fact(runtime, "mpi_library");
  report.mpi_reason = fact(runtime, "mpi_reason");
  report.simd = fact(runtime, "simd");
  return report;
}

std::string build_report_text(const BuildReport& report) {
  std::string text = "Roundel v" ROUNDEL_VERSION ":\n";
  std::string reasons;
  for (const Checklist& list : report.checklists) {
    text += fmt::format("\nAvailable {}:\n", list.title);
    for (const Box& box : list.boxes) {
      text += fmt::format("    [{}] {}\n", box.why_empty.empty() ? 'X' : ' ', box.name);
      const std::string reason = fmt::format("    {}: {}\n", box.name, box.why_empty);
      if (!box.why_empty.empty() && reasons.find(reason) == std::string::npos) reasons += reason;
    }
  }
  text += "\nVersions:\n";
  for (const auto& [name, version] : report.versions) {
    text += fmt::format("    {}: {}\n", name, either(version, "none"));
  }
  if (!report.mpi_library.empty())
    text += fmt::format("\nMPI library: {}, since {}\n", report.mpi_library, report.mpi_reason);
  text += fmt::format("\nSIMD target: {}\n\nWhy some are not available:\n{}",
                      either(report.simd, "unknown"), reasons);
  if (!report.notes.empty()) text += "\nNotes:\n";
  for (const std::string& note : report.notes) text += fmt::format("    {}\n", note);
  return text;
}

std::string build_report_json(const BuildReport& report) {
  using Json = nlohmann::ordered_json;
  const auto or_null = [](const std::string& text) { return text.empty() ? Json() : Json(text); };
  Json json{{"version", ROUNDEL_VERSION}};
  for (const Checklist& list : report.checklists) {
    for (const Box& box : list.boxes) {
      json[list.key][box.name] = {{"available", box.why_empty.empty()},
                                  {"reason", or_null(box.why_empty)}};
    }
  }
  for (const auto& [name, version] : report.versions) json["versions"][name] = or_null(version);
  json["mpi_library"] = {{"file", or_null(report.mpi_library)},
                         {"reason", or_null(report.mpi_reason)}};
  json["simd"] = or_null(report.simd);
  json["notes"] = report.notes;
  return json.dump(2, ' ', false, Json::error_handler_t::replace) + "\n";
}

}  // namespace

std::string check_build(bool as_json) {
  return (as_json ? build_report_json : build_report_text)(inspect_build());
}

}  // namespace roundel::launcher
