#include "tests/runtime/gpu/stream_stress.hpp"

namespace roundel::test {

int count_misordered_sums(Runtime& runtime, const GpuProgram& program, int steps,
                          std::size_t largest, std::size_t backlog_count) {
  const Placement& placement = runtime.placement();
  const auto term = [](int rank, int step) { return static_cast<float>((rank + 1) * (step + 1)); };
  const auto filled = [&](std::size_t count, float value) {
    return GpuVector(program, std::vector(count, value));
  };
  const std::vector<std::size_t> counts{1, 77, largest / 3, largest};
  const GpuVector backlog = filled(backlog_count, 0);
  const GpuVector backlog_copy = filled(backlog_count, 0);
  std::vector<GpuVector> tensors;
  std::vector<GpuVector> terms;
  std::vector<GpuVector> sums;
  for (const std::size_t count : counts) {
    tensors.push_back(filled(count, -1));
    for (int step = 0; step < steps; ++step) {
      terms.push_back(filled(count, term(placement.rank, step)));
      sums.push_back(filled(count, -1));
    }
  }

  std::minstd_rand random(static_cast<unsigned>(placement.rank) + 1);
  const auto index_of = [steps](std::size_t tensor, int step) { return tensor * steps + step; };
  for (int step = 0; step < steps; ++step) {
    std::vector<Work> works;
    for (std::size_t tensor = 0; tensor < tensors.size(); ++tensor) {
      for (auto copies = random() % 8; copies-- > 0;) {
        program.stream().copy(backlog.bytes(), backlog_copy.bytes());
      }
      program.stream().copy(terms[index_of(tensor, step)].bytes(), tensors[tensor].bytes());
      works.push_back(runtime.submit(tensors[tensor].sum(std::to_string(tensor)),
                                     random() % 2 == 0 ? Then::kCompute : Then::kWait));
    }
    for (std::size_t tensor = 0; tensor < tensors.size(); ++tensor) {
      program.wait(works[tensor]);
      program.stream().copy(tensors[tensor].bytes(), sums[index_of(tensor, step)].bytes());
    }
  }

  int wrong = 0;
  for (int step = 0; step < steps; ++step) {
    float total = 0;
    for (int rank = 0; rank < placement.size; ++rank) total += term(rank, step);
    for (std::size_t tensor = 0; tensor < tensors.size(); ++tensor) {
      wrong += sums[index_of(tensor, step)].read() == std::vector(counts[tensor], total) ? 0 : 1;
    }
  }
  return wrong;
}

}  // namespace roundel::test
