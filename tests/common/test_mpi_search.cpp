// The order in which a host's MPIs are preferred.
#include <doctest/doctest.h>
#include <fmt/format.h>

#include "common/mpi_search.hpp"
#include "tests/support/file_tree.hpp"

namespace roundel::test {

TEST_CASE("the launcher's family comes first, and within it the site's MPI before a wheel's") {
  const FileTree tree({{"venv/bin/mpirun", ""},
                       {"venv/lib/libmpi.so.12", ""},
                       {"venv/lib64/python3.12/dist-packages/mpich-5.0.dist-info/RECORD", ""},
                       {"site/bin/mpiexec", ""},
                       {"site/lib64/libmpi.so.40", ""}});
  const std::filesystem::path root = canonical(std::filesystem::path(tree.root));
  for (const char* program : {"venv/bin/mpirun", "site/bin/mpiexec"})
    permissions(root / program, std::filesystem::perms::owner_all);
  const std::filesystem::path module = root / "venv/lib/python3.12/site-packages/roundel/_core.so";
  const auto order = [&](const Environment& environment) {
    std::vector<std::string> files;
    for (const MpiCandidate& one : list_mpi_candidates(environment, module)) {
      if (one.file.find("/libmpi") != std::string::npos || one.file == "libmpi.so.12")
        files.push_back(one.file.substr(one.file.starts_with('/') ? root.native().size() + 1 : 0));
    }
    return files;
  };
  using Files = std::vector<std::string>;
  const std::string path = fmt::format("{0}/venv/bin:{0}/site/bin", root.native());
  const std::string site = "site/lib64/libmpi.so.40";
  const std::string wheel = "venv/lib/libmpi.so.12";

  CHECK(find_mpiruns({{"PATH", path}}, module).front() == root / "site/bin/mpiexec");
  CHECK(find_mpiruns({{"PATH", path}, {"ROUNDEL_MPI_LIBRARY", root / wheel}}, module).front() ==
        root / "venv/bin/mpirun");
  CHECK(order({{"PATH", path}}) == Files{site, "libmpi.so.12", wheel});
  CHECK(order({}) == Files{"libmpi.so.12", wheel});
  CHECK(order({{"PATH", path}, {"MPI_LOCALRANKID", "0"}}) == Files{"libmpi.so.12", wheel, site});
  CHECK(order({{"PATH", path}, {"SLURM_STEP_NUM_TASKS", "2"}, {"PMI_RANK", "0"}}).back() == site);
  CHECK(order({{"PATH", path}, {"ROUNDEL_MPI_LIBRARY", "my/libmpi.so"}}) == Files{"my/libmpi.so"});
}

}  // namespace roundel::test
