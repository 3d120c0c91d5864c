// worker.py's method, for the programs in C++: one clock, one way to sample and one check for all.
// A program's arguments: scratch folder, seconds, then for each row: key, call and number of
// floats.
#pragma once

#include <algorithm>
#include <chrono>
#include <fstream>
#include <functional>
#include <iterator>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

namespace benchmark {

/// This rank's place in the job, and the calls that the method needs from the library being timed.
struct World {
  int rank = 0;
  int size = 0;
  std::function<void()> barrier;
  std::function<double(double)> largest;  // of the values that the ranks give
};

/// One row on this rank.
struct Work {
  std::span<float> input;
  std::span<float> output;
  std::function<void()> run;
  std::function<float(std::size_t)> expected;  // at each place of the output
};

/// The seconds that each call took.
using Samples = std::vector<double>;

inline float value_at(std::size_t index, std::size_t rank) {
  return static_cast<float>(index % 61 + rank);
}

inline float sum_at(std::size_t index, int ranks) {
  float sum = 0;
  for (int rank = 0; rank < ranks; ++rank) sum += value_at(index, rank);
  return sum;
}

inline double seconds_of(const std::function<void()>& run) {
  const auto started = std::chrono::steady_clock::now();
  run();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - started).count();
}

/// Takes as many samples as fit in `budget` seconds, and throws if the last result is wrong.
inline Samples measure(const Work& work, double budget, const World& world) {
  const auto sample = [&] {
    for (std::size_t i = 0; i < work.input.size(); ++i) work.input[i] = value_at(i, world.rank);
    world.barrier();
    return seconds_of(work.run);
  };
  constexpr std::size_t kWarmUpSamples = 3;
  constexpr std::size_t kLeastSamples = 5;
  constexpr std::size_t kLongestRound = 100;
  constexpr std::size_t kMostSamples = 100000;
  for (std::size_t i = 0; i < kWarmUpSamples; ++i) sample();
  Samples samples;
  // The ranks compare their clocks between short rounds, for the reason that sampling.py gives.
  for (double spent = 0; samples.empty() || (spent < budget && samples.size() < kMostSamples);) {
    const std::size_t round =
        samples.empty() ? kLeastSamples : std::min(samples.size() / 8 + 1, kLongestRound);
    spent += world.largest(
        seconds_of([&] { std::generate_n(std::back_inserter(samples), round, sample); }));
  }

  for (std::size_t i = 0; i < work.output.size(); ++i) {
    if (work.output[i] == work.expected(i)) continue;
    throw std::runtime_error("the result is wrong on rank " + std::to_string(world.rank));
  }
  return samples;
}

using MeasureRow = Samples (*)(const std::string& call, std::size_t count, double budget,
                               const World& world);

/// Measures the rows that the program's arguments name, and writes this rank's samples as JSON.
inline void measure_rows(const std::vector<std::string>& words, const World& world,
                         MeasureRow measure_row) {
  std::ofstream out(words.at(0) + "/" + std::to_string(world.rank) + ".json");
  const double budget = std::stod(words.at(1));
  out << '{';
  for (std::size_t row = 2; row < words.size(); row += 3) {
    const Samples samples =
        measure_row(words.at(row + 1), std::stoul(words.at(row + 2)), budget, world);
    out << (row == 2 ? "\"" : ",\"") << words[row] << "\":[";
    for (const double& seconds : samples) out << (&seconds == samples.data() ? "" : ",") << seconds;
    out << ']';
  }
  out << '}';
}

}  // namespace benchmark
