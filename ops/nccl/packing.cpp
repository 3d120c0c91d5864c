#include "ops/nccl/packing.hpp"

namespace roundel::gpu {

void add_runs_to_pack(const Conversion& how, const ByteList& list, Window window,
                      std::vector<Run>& runs) {
  const std::size_t element = size_of(how.tensor);
  std::size_t offset = window.first * element;
  const std::size_t end = offset + list.available(offset, window.count * element);
  while (offset < end) {
    const std::span<std::byte> run = list.run_at(offset);
    const std::size_t count = std::min(run.size(), end - offset) / element;
    runs.push_back({run.data(), window.buffer, count});
    window.buffer += count * size_of(how.wire);
    offset += count * element;
  }
}

void pack(const Stream& stream, const Conversion& how, const ByteList& list, Window window) {
  std::vector<Run> runs;
  add_runs_to_pack(how, list, window, runs);
  stream.convert(how, std::move(runs));
}

void unpack(const Stream& stream, const Conversion& how, const ByteList& list, Window window) {
  std::vector<Run> runs;
  add_runs_to_pack(how, list, window, runs);
  for (Run& run : runs) std::swap(run.from, run.to);
  stream.convert(how, std::move(runs));
}

}  // namespace roundel::gpu
