// MPI's collectives and the floor, by worker.py's method.
// Arguments: scratch folder, seconds, then for each row: key, call and number of floats.
#include <mpi.h>

#include <algorithm>
#include <fstream>
#include <functional>
#include <iostream>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

namespace {

constexpr int kLeastSamples = 5;
constexpr int kMostSamples = 100000;

struct World {
  int rank = 0;
  int size = 0;
};

/// One row on this rank.
struct Work {
  std::span<float> input;
  std::span<float> output;
  std::function<void()> run;
  std::function<float(std::size_t)> expected;  // at each place of the output
};

float value_at(std::size_t index, std::size_t rank) {
  return static_cast<float>(index % 61 + rank);
}

float sum_at(std::size_t index, const World& world) {
  float sum = 0;
  for (int rank = 0; rank < world.size; ++rank) sum += value_at(index, rank);
  return sum;
}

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
            [=](std::size_t i) { return sum_at(i, world); }};
  }
  if (call == "broadcast") {
    return {first, first, [=] { MPI_Bcast(in, count, MPI_FLOAT, 0, all); },
            [](std::size_t i) { return value_at(i, 0); }};
  }
  if (call == "allgather") {
    return {{in, share},
            {out, share * world.size},
            [=] { MPI_Allgather(in, each, MPI_FLOAT, out, each, MPI_FLOAT, all); },
            [=](std::size_t i) { return value_at(i % share, i / share); }};
  }
  if (call == "reducescatter") {
    return {first,
            {out, share},
            [=] { MPI_Reduce_scatter_block(in, out, each, MPI_FLOAT, MPI_SUM, all); },
            [=](std::size_t i) { return sum_at(own + i, world); }};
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
  return {{own, count}, {own, count}, run, [=](std::size_t i) { return sum_at(i, world); }};
}

double sample(const Work& work, int rank) {
  for (std::size_t i = 0; i < work.input.size(); ++i) work.input[i] = value_at(i, rank);
  MPI_Barrier(MPI_COMM_WORLD);
  const double started = MPI_Wtime();
  work.run();
  return MPI_Wtime() - started;
}

void measure(const Work& work, double budget, int rank, std::ostream& out) {
  sample(work, rank);
  const double started = MPI_Wtime();
  for (int i = 0; i < 2; ++i) sample(work, rank);
  double each = (MPI_Wtime() - started) / 2;
  MPI_Allreduce(MPI_IN_PLACE, &each, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
  std::vector<double> samples(
      static_cast<std::size_t>(std::clamp<double>(budget / each, kLeastSamples, kMostSamples)));
  for (double& seconds : samples) seconds = sample(work, rank);
  for (const double& seconds : samples) out << (&seconds == samples.data() ? "" : ",") << seconds;

  for (std::size_t i = 0; i < work.output.size(); ++i) {
    if (work.output[i] == work.expected(i)) continue;
    std::cerr << "the result is wrong on rank " << rank << '\n';
    MPI_Abort(MPI_COMM_WORLD, 1);
  }
}

void measure_row(const std::string& call, std::size_t count, double budget, const World& world,
                 std::ostream& out) {
  if (call == "floor") {
    MPI_Win window = MPI_WIN_NULL;
    measure(floor_work(count, window, world), budget, world.rank, out);
    MPI_Win_free(&window);
    return;
  }
  std::vector<float> first(count);
  std::vector<float> second(count);
  measure(mpi_work(call, first, second, world), budget, world.rank, out);
}

}  // namespace

// NOLINTNEXTLINE(bugprone-exception-escape): its arguments come from the benchmark, not from a user
int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  World world;
  MPI_Comm_rank(MPI_COMM_WORLD, &world.rank);
  MPI_Comm_size(MPI_COMM_WORLD, &world.size);
  const std::vector<std::string> words(argv + 1, argv + argc);
  std::ofstream out(words.at(0) + "/" + std::to_string(world.rank) + ".json");
  out << '{';
  for (std::size_t row = 2; row < words.size(); row += 3) {
    out << (row == 2 ? "\"" : ",\"") << words[row] << "\":[";
    measure_row(words.at(row + 1), std::stoul(words.at(row + 2)), std::stod(words[1]), world, out);
    out << ']';
  }
  out << '}';
  MPI_Finalize();
}
