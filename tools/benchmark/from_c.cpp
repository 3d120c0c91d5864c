// The MPI peer, by worker.py's method. Arguments: scratch folder, seconds, then row=floats pairs.
#include <mpi.h>

#include <algorithm>
#include <fstream>
#include <iostream>
#include <string>
#include <vector>

namespace {

constexpr int kLeastSamples = 5;
constexpr int kMostSamples = 100000;

float pattern(std::size_t index) { return static_cast<float>(index % 61); }

double sample(std::vector<float>& values, int rank) {
  for (std::size_t i = 0; i < values.size(); ++i) values[i] = pattern(i) + static_cast<float>(rank);
  MPI_Barrier(MPI_COMM_WORLD);
  const double started = MPI_Wtime();
  MPI_Allreduce(MPI_IN_PLACE, values.data(), static_cast<int>(values.size()), MPI_FLOAT, MPI_SUM,
                MPI_COMM_WORLD);
  return MPI_Wtime() - started;
}

void measure(std::size_t count, double budget, int rank, int size, std::ostream& out) {
  std::vector<float> values(count);
  sample(values, rank);
  const double started = MPI_Wtime();
  for (int i = 0; i < 2; ++i) sample(values, rank);
  double each = (MPI_Wtime() - started) / 2;
  MPI_Allreduce(MPI_IN_PLACE, &each, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
  std::vector<double> samples(
      static_cast<std::size_t>(std::clamp<double>(budget / each, kLeastSamples, kMostSamples)));
  for (double& seconds : samples) seconds = sample(values, rank);
  for (const double& seconds : samples) out << (&seconds == samples.data() ? "" : ",") << seconds;

  const int rank_sum = size * (size - 1) / 2;
  for (std::size_t i = 0; i < count; ++i) {
    if (values[i] == pattern(i) * static_cast<float>(size) + static_cast<float>(rank_sum)) continue;
    std::cerr << "the sum is wrong on rank " << rank << '\n';
    MPI_Abort(MPI_COMM_WORLD, 1);
  }
}

}  // namespace

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  int rank = 0;
  int size = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &size);
  const std::vector<std::string> arguments(argv + 1, argv + argc);
  std::ofstream out(arguments.at(0) + "/" + std::to_string(rank) + ".json");
  out << '{';
  for (std::size_t index = 2; index < arguments.size(); ++index) {
    const std::string& row = arguments[index];
    const std::size_t equals = row.find('=');
    out << (index == 2 ? "\"" : ",\"") << row.substr(0, equals) << "\":[";
    measure(std::stoul(row.substr(equals + 1)), std::stod(arguments[1]), rank, size, out);
    out << ']';
  }
  out << '}';
  MPI_Finalize();
}
