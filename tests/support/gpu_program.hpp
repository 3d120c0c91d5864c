// Plays the framework on one rank's GPU, real or simulated. It works on the default stream.
#pragma once

#include "runtime/api/runtime.hpp"
#include "tests/support/oracle.hpp"

namespace roundel::test {

/// For the thread that made it.
class GpuProgram {
 public:
  /// Makes the rank's GPU current, as roundel.torch.init() does.
  GpuProgram(Runtime& runtime, gpu::Api& api);

  [[nodiscard]] const gpu::Stream& stream() const { return stream_; }
  [[nodiscard]] int ordinal() const { return stream_.device().ordinal(); }

  /// Allocated and freed in the stream's order, as by a caching allocator.
  [[nodiscard]] std::shared_ptr<std::byte> allocate(std::size_t size) const {
    return stream_.borrow(size);
  }
  /// Queues the copy, so `from` must stay until the stream has done it.
  void upload(const void* from, std::size_t size, std::byte* to) const;
  /// These two block until the stream has got there.
  [[nodiscard]] Bytes download(std::byte* from, std::size_t size) const;
  void synchronize() const;

  /// Ticket::wait(), after which the stream waits for the operation too.
  void wait(const Work& work) const;
  /// After wait(): the result of an operation that allocates one.
  [[nodiscard]] Bytes result_of(const Operation& operation) const;

 private:
  gpu::Stream stream_;
};

/// A vector of float32 on the GPU. For the program's thread.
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
