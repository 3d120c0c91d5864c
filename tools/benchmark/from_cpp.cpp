// Roundel's collectives through its public C++ interface. See method.hpp for the arguments.
#include <roundel/roundel.hpp>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

#include "method.hpp"

namespace benchmark {
namespace {

Samples measure_row(const std::string& call, std::size_t count, double budget, const World& world) {
  std::vector<float> buffer(count);
  const std::span values(buffer);
  const roundel::Options sum{.op = roundel::ReduceOp::kSum};
  const auto expected = [&](std::size_t i) { return sum_at(i, world.size); };
  if (call == "persistent") {
    roundel::Persistent operation = roundel::allreduce_init(values, sum);
    return measure({values, values, [&] { operation.run(); }, expected}, budget, world);
  }
  if (call == "allgather") {
    std::vector<float> own(count / world.size);
    const auto run = [&] { roundel::allgather_into(std::span<const float>(own), values); };
    const auto gathered = [&](std::size_t i) { return value_at(i % own.size(), i / own.size()); };
    return measure({own, values, run, gathered}, budget, world);
  }
  if (call != "allreduce") throw std::invalid_argument(call);
  return measure({values, values, [&] { roundel::allreduce(values, sum); }, expected}, budget,
                 world);
}

double largest(double value) {
  roundel::allreduce(std::span(&value, 1), {.op = roundel::ReduceOp::kMax});
  return value;
}

}  // namespace
}  // namespace benchmark

// NOLINTNEXTLINE(bugprone-exception-escape): an error ends the job, and the benchmark shows it
int main(int argc, char** argv) {
  roundel::init();
  const benchmark::World world{roundel::rank(), roundel::size(), [] { roundel::barrier(); },
                               benchmark::largest};
  benchmark::measure_rows({argv + 1, argv + argc}, world, benchmark::measure_row);
}
