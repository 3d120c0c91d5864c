// The GPU back end that works without NCCL.
#pragma once

#include "ops/backend.hpp"
#include "ops/nccl/staging.hpp"

namespace roundel::gpu {

/// Collectives on device memory that copy it to the host, run a CPU back end, and copy the result
/// back. A task ends once that last copy is on the staging stream. Backend's threading rule
/// applies.
class StagedBackend final : public Backend {
 public:
  /// Reducescatter and alltoall stage all of their data; the others go `chunk` bytes at a time.
  StagedBackend(Backend& host, Staging& staging, std::size_t group_rank, std::size_t chunk);

  Task allreduce(Reduction reduction, const ByteList& input, const ByteList& output) override;
  Task reducescatter(Reduction reduction, Blocks blocks, const ByteList& output) override;
  Task broadcast(const ByteList& data, std::size_t root) override;
  Task allgather(const ByteList& input, Blocks blocks) override;
  Task alltoall(std::span<const ByteList> outgoing, std::span<const ByteList> incoming) override;

 private:
  [[nodiscard]] const Stream& stream() const { return staging_->stream(); }

  Backend* host_;
  Staging* staging_;
  std::size_t group_rank_;
  std::size_t chunk_;
};

}  // namespace roundel::gpu
