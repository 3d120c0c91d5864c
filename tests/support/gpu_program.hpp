// What a framework would do on one rank's GPU, real or simulated.
#pragma once

#include "runtime/api/runtime.hpp"
#include "tests/support/oracle.hpp"

namespace roundel::test {

/// A minimal framework that allocates, copies and waits on the GPU's default stream. Only the
/// thread that created it may use it.
class GpuProgram {
 public:
  /// Makes the rank's GPU current, as roundel.torch.init() does.
  GpuProgram(Runtime& runtime, gpu::Api& api);

  [[nodiscard]] const gpu::Stream& stream() const { return stream_; }
  [[nodiscard]] int ordinal() const { return stream_.device().ordinal(); }

  /// Returns memory that is allocated and freed in stream order, as by a caching allocator.
  [[nodiscard]] std::shared_ptr<std::byte> allocate(std::size_t size) const {
    return stream_.borrow(size);
  }
  /// Queues the copy, so `from` must stay valid until the stream has done it.
  void upload(const void* from, std::size_t size, std::byte* to) const;
  /// These two block until all work queued on the stream has completed.
  [[nodiscard]] Bytes download(std::byte* from, std::size_t size) const;
  void synchronize() const;

  /// Calls Work::wait(), and then makes the stream wait for the operation too.
  void wait(const Work& work) const;
  /// Downloads the result of an operation that allocates one. Call wait() first.
  [[nodiscard]] Bytes result_of(const Operation& operation) const;

 private:
  gpu::Stream stream_;
};

/// A vector of float32 on the GPU. Only the GpuProgram's thread may use it.
class GpuVector {
 public:
  /// Blocks until the values are there.
  GpuVector(const GpuProgram& program, const std::vector<float>& values);

  [[nodiscard]] ByteList bytes() const { return {memory_.get(), count_ * sizeof(float)}; }
  [[nodiscard]] Operand operand() const;
  /// An allreduce in place.
  [[nodiscard]] Request sum(std::string name = {}, int process_set = 0) const;
  [[nodiscard]] std::vector<float> read() const;

 private:
  const GpuProgram* program_;
  std::size_t count_;
  std::shared_ptr<std::byte> memory_;
};

}  // namespace roundel::test
