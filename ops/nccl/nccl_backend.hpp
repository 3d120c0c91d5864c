// The GPU back end that uses NCCL.
#pragma once

#include "ops/backend.hpp"
#include "ops/nccl/communicator.hpp"
#include "ops/nccl/wire.hpp"

namespace roundel::gpu {

/// Collectives on device memory, through NCCL. A task ends once its work is on the communicator's
/// stream.
///
/// A contiguous list is passed to NCCL directly, if its elements need no conversion. Any other list
/// is packed into the fusion buffer, one bufferful at a time. So, unlike on the host, all ranks
/// must divide their lists into buffers in the same way. Communicator's threading rule applies.
class NcclBackend final : public Backend {
 public:
  /// `buffer` is the fusion buffer. It is on the device, has 16 bytes or more for each rank, and is
  /// used on no other stream.
  NcclBackend(Communicator& communicator, std::span<std::byte> buffer, bool half_sums)
      : communicator_(&communicator), buffer_(buffer), half_sums_(half_sums) {}

  Task allreduce(Reduction reduction, const ByteList& input, const ByteList& output) override;
  Task broadcast(const ByteList& data, std::size_t root) override;
  Task reducescatter(Reduction reduction, Blocks blocks, const ByteList& output) override;
  Task allgather(const ByteList& input, Blocks blocks) override;
  Task alltoall(std::span<const ByteList> outgoing, std::span<const ByteList> incoming) override;

 private:
  [[nodiscard]] const Stream& stream() const { return communicator_->stream(); }
  Task allgather_through_buffer(const ByteList& input, Blocks blocks);
  /// Calls all_reduce or reduce_scatter on the tensors themselves.
  Task reduce_directly(decltype(&nccl::Table::all_reduce) function, Wire wire, const void* input,
                       const ByteList& output);

  Communicator* communicator_;
  std::span<std::byte> buffer_;
  bool half_sums_;
};

}  // namespace roundel::gpu
