// The GPU back end that uses NCCL.
#pragma once

#include "ops/backend.hpp"
#include "ops/nccl/packing.hpp"
#include "ops/nccl/pipeline.hpp"
#include "ops/nccl/wire.hpp"

namespace roundel::gpu {

/// How float16 and bfloat16 are summed, where that makes a difference.
enum class HalfSums : std::uint8_t {
  kWidened,    // by NCCL in float32, at twice the bytes
  kExchanged,  // by our kernel in float32, after each rank has sent each other rank its share
  kAsTheyAre,  // by NCCL in their own type, which rounds after each addition
};

/// Collectives on device memory, through NCCL. A task ends once its work is in the pipeline.
///
/// A contiguous list is passed to NCCL directly, if its elements need no cast. Any other list is
/// packed into the fusion buffer, one window at a time. So, unlike on the host, all ranks must
/// divide their lists into buffers in the same way. Communicator's threading rule applies.
class NcclBackend final : public Backend {
 public:
  /// The smallest capacity that the pipeline needs for each rank: one slot of the widest type.
  static constexpr std::size_t kLeastCapacity = kSlot * sizeof(Limbs);

  NcclBackend(Pipeline& pipeline, HalfSums half_sums)
      : pipeline_(&pipeline), half_sums_(half_sums) {}

  Task allreduce(Reduction reduction, const ByteList& input, const ByteList& output) override;
  Task broadcast(const ByteList& data, std::size_t root) override;
  Task reducescatter(Reduction reduction, Blocks blocks, const ByteList& output) override;
  Task allgather(const ByteList& input, Blocks blocks) override;
  Task alltoall(std::span<const ByteList> outgoing, std::span<const ByteList> incoming) override;
  Task end_group() override { return pipeline_->end_group(); }

 private:
  [[nodiscard]] Wire wire_of(const Reduction& reduction) const;
  [[nodiscard]] bool exchanges(const Wire& wire) const;
  /// The most elements in each of `parts` windows that share the pipeline's capacity.
  [[nodiscard]] std::size_t capacity_for(std::size_t element, std::size_t parts = 1) const;

  void allreduce_in_place(const Wire& wire, std::span<std::byte> input, std::byte* output);
  Task allreduce_through_buffer(const Wire& wire, const ByteList& input, const ByteList& output);
  Task allreduce_by_exchange(const Wire& wire, const ByteList& input, const ByteList& output);
  Task allgather_through_buffer(const ByteList& input, Blocks blocks);
  /// Sends part i of `terms` to group rank i. Returns where the parts that arrive will lie, in the
  /// order of their ranks. Each has `size` bytes.
  std::byte* exchange(const std::byte* terms, std::size_t size);
  void convert_afterwards(const Conversion& how, std::vector<Run> runs);
  void unpack_afterwards(const Conversion& how, const ByteList& list, Window window);

  Pipeline* pipeline_;
  HalfSums half_sums_;
};

}  // namespace roundel::gpu
