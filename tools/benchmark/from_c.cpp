// MPI's collectives and the floor. See method.hpp for the arguments.
#include <mpi.h>

#include <algorithm>
#include <numeric>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

#include "method.hpp"

namespace benchmark {
namespace {

Work mpi_work(const std::string& call, std::vector<float>& first, std::vector<float>& second,
              const World& world) {
  const std::size_t share = first.size() / world.size;
  const std::size_t own = world.rank * share;
  const int count = static_cast<int>(first.size());
  const int each = static_cast<int>(share);
  float* in = first.data();
  float* out = second.data();
  MPI_Comm all = MPI_COMM_WORLD;
  if (call == "allreduce") {
    return {first, first, [=] { MPI_Allreduce(MPI_IN_PLACE, in, count, MPI_FLOAT, MPI_SUM, all); },
            [=](std::size_t i) { return sum_at(i, world.size); }};
  }
  if (call == "broadcast") {
    return {first, first, [=] { MPI_Bcast(in, count, MPI_FLOAT, 0, all); },
            [](std::size_t i) { return value_at(i, 0); }};
  }
  const auto gathered = [=](std::size_t i) { return value_at(i % share, i / share); };
  if (call == "allgather") {
    return {{in, share},
            {out, share * world.size},
            [=] { MPI_Allgather(in, each, MPI_FLOAT, out, each, MPI_FLOAT, all); },
            gathered};
  }
  if (call == "iallgatherv") {  // what Roundel would call: it must not block, and blocks may differ
    const std::vector<int> counts(world.size, each);
    std::vector<int> starts(world.size);
    std::exclusive_scan(counts.begin(), counts.end(), starts.begin(), 0);
    const auto run = [=] {
      MPI_Request request = MPI_REQUEST_NULL;
      MPI_Iallgatherv(in, each, MPI_FLOAT, out, counts.data(), starts.data(), MPI_FLOAT, all,
                      &request);
      MPI_Wait(&request, MPI_STATUS_IGNORE);
    };
    return {{in, share}, {out, share * world.size}, run, gathered};
  }
  if (call == "reducescatter") {
    return {first,
            {out, share},
            [=] { MPI_Reduce_scatter_block(in, out, each, MPI_FLOAT, MPI_SUM, all); },
            [=](std::size_t i) { return sum_at(own + i, world.size); }};
  }
  if (call != "alltoall") throw std::invalid_argument(call);
  return {first,
          {out, share * world.size},
          [=] { MPI_Alltoall(in, each, MPI_FLOAT, out, each, MPI_FLOAT, all); },
          [=](std::size_t i) { return value_at(own + i % share, i / share); }};
}

/// The least that an allreduce can do: every buffer is in shared memory already, and each rank sums
/// its share of them and writes it to all.
Work floor_work(std::size_t count, MPI_Win& window, const World& world) {
  float* own = nullptr;
  MPI_Win_allocate_shared(static_cast<MPI_Aint>(count * sizeof(float)), sizeof(float),
                          MPI_INFO_NULL, MPI_COMM_WORLD, static_cast<void*>(&own), &window);
  std::vector<float*> buffers(world.size);
  for (int rank = 0; rank < world.size; ++rank) {
    MPI_Aint bytes = 0;
    int unit = 0;
    MPI_Win_shared_query(window, rank, &bytes, &unit, static_cast<void*>(&buffers[rank]));
  }
  const auto run = [=] {
    const std::size_t begin = count * world.rank / world.size;
    const std::size_t end = count * (world.rank + 1) / world.size;
    float* __restrict first = buffers.front();
    float* __restrict last = buffers.back();
    const std::span<float* const> between(buffers.data() + 1, buffers.size() - 2);
    for (const float* other : between) {
      for (std::size_t i = begin; i < end; ++i) first[i] += other[i];
    }
    for (std::size_t i = begin; i < end; ++i) first[i] = last[i] = first[i] + last[i];
    for (float* other : between) std::copy(first + begin, first + end, other + begin);
    MPI_Barrier(MPI_COMM_WORLD);
  };
  return {{own, count}, {own, count}, run, [=](std::size_t i) { return sum_at(i, world.size); }};
}

Samples measure_row(const std::string& call, std::size_t count, double budget, const World& world) {
  if (call == "floor") {
    MPI_Win window = MPI_WIN_NULL;
    Samples samples = measure(floor_work(count, window, world), budget, world);
    MPI_Win_free(&window);
    return samples;
  }
  std::vector<float> first(count);
  std::vector<float> second(count);
  return measure(mpi_work(call, first, second, world), budget, world);
}

double largest(double value) {
  MPI_Allreduce(MPI_IN_PLACE, &value, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
  return value;
}

}  // namespace
}  // namespace benchmark

// NOLINTNEXTLINE(bugprone-exception-escape): an error ends the job, and the benchmark shows it
int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  benchmark::World world{.barrier = [] { MPI_Barrier(MPI_COMM_WORLD); },
                         .largest = benchmark::largest};
  MPI_Comm_rank(MPI_COMM_WORLD, &world.rank);
  MPI_Comm_size(MPI_COMM_WORLD, &world.size);
  benchmark::measure_rows({argv + 1, argv + argc}, world, benchmark::measure_row);
  MPI_Finalize();
}
