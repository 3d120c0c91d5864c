// A check of NCCL's abort, which runs on both simulated and real GPUs.
#pragma once

#include <doctest/doctest.h>

#include "tests/support/gpu_program.hpp"

namespace roundel::test {

/// Checks that a rank's failure releases the other ranks' streams. Rank 0 fails before its part of
/// an alltoall, for which NCCL on the others then waits. NCCL connects peers at their first
/// alltoall, so the others wait in a kernel only if `is_connected`, and otherwise on the host.
/// Every rank of one host must call it, and the runtime is unusable afterwards.
inline void check_abort(Runtime& runtime, const GpuProgram& program, bool is_connected) {
  const Placement& placement = runtime.placement();
  const GpuVector values(program, std::vector<float>(static_cast<std::size_t>(placement.size)));
  program.wait(runtime.submit(values.sum(), Then::kWait));
  // A second communicator, which must not keep the abort of the first from ending.
  const int pair = placement.size > 2 ? runtime.add_process_set({1, 2}) : 0;
  if (pair != 0 && (placement.rank == 1 || placement.rank == 2)) {
    program.wait(runtime.submit(values.sum({}, pair), Then::kWait));
  }
  Request request = values.sum("doomed");
  request.kind = Kind::kAlltoall;
  request.splits.emplace(placement.size, 1);
  if (is_connected) program.wait(runtime.submit(request, Then::kWait));
  program.synchronize();
  runtime.submit({}, Then::kWait).wait();

  if (placement.rank == 0) {
    // One element, repeated so often that no GPU has room for the contiguous copy.
    request.operands[0].input.shape = {std::int64_t{1} << 42};
    request.operands[0].input.strides = {0};
  }
  const auto run = [&] {
    const Work work = runtime.submit(request, Then::kWait);
    program.wait(work);
    program.synchronize();
    program.wait(work);
  };
  // The others learn of the failure from the liveness table or from NCCL, whichever is first.
  CHECK_THROWS_WITH_AS(run(), doctest::Contains(placement.rank == 0 ? "has no room for" : "rank"),
                       CollectiveError);
  program.synchronize();
}

}  // namespace roundel::test
