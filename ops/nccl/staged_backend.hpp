// Collectives on lists of device memory without NCCL: down to the host, through a CPU back end,
// and up again.
#pragma once

#include "ops/backend.hpp"
#include "ops/nccl/staging.hpp"

namespace roundel::gpu {

/// A task ends once the copy back is on the staging stream. Backend's threading rule applies.
class StagedBackend : public Backend {
 public:
  /// Allreduce and broadcast go `chunk` bytes at a time; the others stage all of their data.
  StagedBackend(Backend& host, Staging& staging, std::size_t member, std::size_t chunk);

  Task allreduce(Reduction reduction, const ByteList& input, const ByteList& output) override;
  Task reducescatter(Reduction reduction, std::span<const ByteList> blocks,
                     const ByteList& output) override;
  Task broadcast(const ByteList& data, std::size_t root) override;
  Task allgather(const ByteList& input, std::span<const ByteList> blocks) override;
  Task alltoall(std::span<const ByteList> outgoing, std::span<const ByteList> incoming) override;

 protected:
  [[nodiscard]] const Stream& stream() const { return staging_->stream(); }

 private:
  Backend* host_;
  Staging* staging_;
  std::size_t member_;
  std::size_t chunk_;
};

/// For a group of one, whose data stays on the device unless it is to be scaled.
class LoneBackend final : public StagedBackend {
 public:
  using StagedBackend::StagedBackend;

  Task allreduce(Reduction reduction, const ByteList& input, const ByteList& output) override;
  Task reducescatter(Reduction reduction, std::span<const ByteList> blocks,
                     const ByteList& output) override {
    return allreduce(reduction, blocks[0], output);
  }
  Task broadcast(const ByteList& data, std::size_t /*root*/) override { return copy(data, data); }
  Task allgather(const ByteList& input, std::span<const ByteList> blocks) override {
    return copy(input, blocks[0]);
  }
  Task alltoall(std::span<const ByteList> outgoing, std::span<const ByteList> incoming) override {
    return copy(outgoing[0], incoming[0]);
  }

 private:
  Task copy(const ByteList& from, const ByteList& to) const;
};

}  // namespace roundel::gpu
