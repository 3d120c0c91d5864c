#include "tests/support/gpu_program.hpp"

#include <cstring>

namespace roundel::test {

GpuProgram::GpuProgram(Runtime& runtime, gpu::Api& api)
    : stream_(gpu::Device(api, runtime.binding().choose()), nullptr) {
  if (ordinal() == kHost) throw CollectiveError("no GPU is visible");
  stream_.device().check(api.set_device(ordinal()));
}

void GpuProgram::upload(const void* from, std::size_t size, std::byte* to) const {
  stream_.copy(ByteList(const_cast<void*>(from), size), ByteList(to, size));
}

Bytes GpuProgram::download(std::byte* from, std::size_t size) const {
  Bytes bytes(size);
  stream_.copy(ByteList(from, size), ByteList(bytes.data(), size));
  synchronize();
  return bytes;
}

void GpuProgram::synchronize() const {
  const gpu::Event end(stream_.device());
  stream_.record(end);
  while (!end.has_passed()) std::this_thread::sleep_for(std::chrono::microseconds(20));
}

void GpuProgram::wait(const Work& work) const {
  work.wait();
  if (work.operation->stream_sync) work.operation->stream_sync->make_stream_wait(stream_.handle());
}

Bytes GpuProgram::result_of(const Operation& operation) const {
  const std::size_t size = operation.result.size;
  const std::shared_ptr<std::byte> own = allocate(size);
  operation.stream_sync->take_result(own.get(), stream_.handle());
  return download(own.get(), size);
}

GpuVector::GpuVector(const GpuProgram& program, const std::vector<float>& values)
    : program_(&program), count_(values.size()), memory_(program.allocate(count_ * sizeof(float))) {
  program.upload(values.data(), count_ * sizeof(float), memory_.get());
  program.synchronize();
}

Operand GpuVector::operand() const {
  const TensorView view{memory_.get(), DType::kFloat32, {static_cast<std::int64_t>(count_)}, {1}};
  return {view, {}, {}, program_->ordinal()};
}

Request GpuVector::sum(std::string name, int process_set) const {
  Request request;
  request.kind = Kind::kAllreduce;
  request.name = std::move(name);
  request.process_set = process_set;
  request.operands.push_back(operand());
  return request;
}

std::vector<float> GpuVector::read() const {
  const Bytes bytes = program_->download(memory_.get(), count_ * sizeof(float));
  std::vector<float> values(count_);
  std::memcpy(values.data(), bytes.data(), bytes.size());
  return values;
}

}  // namespace roundel::test
