// Collectives on lists of device memory, through NCCL.
#pragma once

#include "ops/backend.hpp"
#include "ops/nccl/communicator.hpp"
#include "ops/nccl/wire.hpp"

namespace roundel::gpu {

/// A task ends once its work is on the communicator's stream. A list of one run goes to NCCL as it
/// is, if its elements need no change; any other passes through the fusion buffer, a bufferful at
/// a time. So, unlike on the host, members must cut their lists alike. Communicator's threading
/// rule applies.
class NcclBackend final : public Backend {
 public:
  /// `buffer` is on the device, has 8 bytes or more for each member, and is used on no other
  /// stream.
  NcclBackend(Communicator& communicator, std::span<std::byte> buffer, bool half_sums)
      : communicator_(&communicator), buffer_(buffer), half_sums_(half_sums) {}

  Task allreduce(Reduction reduction, const ByteList& input, const ByteList& output) override;
  Task broadcast(const ByteList& data, std::size_t root) override;

  // In these, every list is one run, and the blocks of a span follow each other in memory.
  Task reducescatter(Reduction reduction, std::span<const ByteList> blocks,
                     const ByteList& output) override;
  Task allgather(const ByteList& input, std::span<const ByteList> blocks) override;
  Task alltoall(std::span<const ByteList> outgoing, std::span<const ByteList> incoming) override;

 private:
  [[nodiscard]] const Stream& stream() const { return communicator_->stream(); }
  /// Calls all_reduce or reduce_scatter on the tensors themselves.
  Task reduce_directly(decltype(&nccl::Table::all_reduce) function, Wire wire, const void* input,
                       const ByteList& output);

  Communicator* communicator_;
  std::span<std::byte> buffer_;
  bool half_sums_;
};

}  // namespace roundel::gpu
