#include "ops/nccl/lone_backend.hpp"

#include "ops/nccl/packing.hpp"
#include "ops/nccl/wire.hpp"

namespace roundel::gpu {
namespace {

constexpr std::size_t kMostScaledAtOnce = std::size_t{1} << 21;

}  // namespace

Task LoneBackend::allreduce(Reduction reduction, const ByteList& input, const ByteList& output) {
  if (reduction.prescale == 1.0 && !reduction.scales_total()) {
    stream_.copy(input, output);
    co_return;
  }
  const Wire wire = Wire::of(reduction, 1, false);
  const std::size_t count = packed_count(input, size_of(reduction.input));
  const std::size_t capacity = std::min(count, kMostScaledAtOnce);
  const std::shared_ptr<std::byte> buffer = stream_.borrow(capacity * size_of(wire.pack.wire));
  for (std::size_t first = 0; first < count; first += capacity) {
    pack(stream_, wire.pack, input, {first, capacity, buffer.get()});
    unpack(stream_, wire.unpack, output, {first, capacity, buffer.get()});
  }
}

Task LoneBackend::copy(const ByteList& from, const ByteList& to) const {
  stream_.copy(from, to);
  co_return;
}

}  // namespace roundel::gpu
