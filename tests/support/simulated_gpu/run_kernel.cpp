#include "tests/support/simulated_gpu/run_kernel.hpp"

namespace roundel::test {
namespace {

void run_grid(std::uint32_t blocks, const auto& run_thread) {
  for (std::uint32_t block = blocks; block-- > 0;) {
    for (std::uint32_t thread = gpu::kBlockThreads; thread-- > 0;) run_thread(block, thread);
  }
}

}  // namespace

void run_kernel(const gpu::ConvertBatch& batch) {
  using Run = void (gpu::ConvertBatch::*)(std::uint32_t, std::uint32_t) const;
  const Run run = gpu::with_kernel(batch.conversion, [](auto kernel) -> Run {
    return &gpu::ConvertBatch::run<decltype(kernel)>;
  });
  run_grid(batch.blocks(), [&](auto block, auto thread) { (batch.*run)(block, thread); });
}

void run_kernel(const gpu::StridedCopy& copy) {
  run_grid(copy.blocks(), [&](auto block, auto thread) { copy.run(block, thread); });
}

}  // namespace roundel::test
