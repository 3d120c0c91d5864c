// The GPU back end for a group of one rank.
#pragma once

#include "ops/backend.hpp"
#include "ops/nccl/stream.hpp"

namespace roundel::gpu {

/// Collectives on device memory that only copy and scale, and so need neither NCCL nor host memory.
/// A task ends once its work is on the stream. Backend's threading rule applies.
class LoneBackend final : public Backend {
 public:
  explicit LoneBackend(Stream stream) : stream_(std::move(stream)) {}

  Task allreduce(Reduction reduction, const ByteList& input, const ByteList& output) override;
  Task reducescatter(Reduction reduction, Blocks blocks, const ByteList& output) override {
    return allreduce(reduction, blocks[0], output);
  }
  Task broadcast(const ByteList& data, std::size_t /*root*/) override { return copy(data, data); }
  Task allgather(const ByteList& input, Blocks blocks) override { return copy(input, blocks[0]); }
  Task alltoall(std::span<const ByteList> outgoing, std::span<const ByteList> incoming) override {
    return copy(outgoing[0], incoming[0]);
  }

 private:
  Task copy(const ByteList& from, const ByteList& to) const;

  Stream stream_;
};

}  // namespace roundel::gpu
