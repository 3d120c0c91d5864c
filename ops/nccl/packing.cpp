#include "ops/nccl/packing.hpp"

namespace roundel::gpu {

std::size_t packed_count(const ByteList& list, std::size_t element) {
  std::size_t count = 0;
  for (std::size_t index = 0; index < list.run_count(); ++index) {
    count += padded(list.run(index).size() / element);
  }
  return count;
}

std::size_t longest_packed(std::span<const ByteList> lists, std::size_t element) {
  std::size_t most = 0;
  for (const ByteList& list : lists) most = std::max(most, packed_count(list, element));
  return most;
}

void add_runs_to_pack(const Conversion& how, const ByteList& list, Window window,
                      std::vector<Run>& runs) {
  const std::size_t element = size_of(how.tensor);
  const std::size_t window_end = window.first + window.count;
  for (std::size_t index = 0, start = 0; index < list.run_count() && start < window_end; ++index) {
    const std::span<std::byte> run = list.run(index);
    const std::size_t first = std::max(start, window.first);
    const std::size_t end = std::min(start + run.size() / element, window_end);
    if (first < end) {
      runs.push_back({run.data() + (first - start) * element,
                      window.buffer + (first - window.first) * size_of(how.wire), end - first});
    }
    start += padded(run.size() / element);
  }
}

void add_runs_to_unpack(const Conversion& how, const ByteList& list, Window window,
                        std::vector<Run>& runs) {
  const std::size_t before = runs.size();
  add_runs_to_pack(how, list, window, runs);
  for (Run& run : std::span(runs).subspan(before)) std::swap(run.from, run.to);
}

void pack(const Stream& stream, const Conversion& how, const ByteList& list, Window window) {
  std::vector<Run> runs;
  add_runs_to_pack(how, list, window, runs);
  stream.convert(how, std::move(runs));
}

void unpack(const Stream& stream, const Conversion& how, const ByteList& list, Window window) {
  std::vector<Run> runs;
  add_runs_to_unpack(how, list, window, runs);
  stream.convert(how, std::move(runs));
}

}  // namespace roundel::gpu
