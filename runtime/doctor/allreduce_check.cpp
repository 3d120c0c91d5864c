#include "runtime/doctor/allreduce_check.hpp"

#include <algorithm>
#include <cstdint>
#include <thread>

namespace roundel::doctor {
namespace {

// Small whole numbers, so that any order of addition is exact.
float weight_of(int rank) { return static_cast<float>(rank % 7 + 1); }
float pattern_at(std::size_t index) { return static_cast<float>(index % 13 + 1); }

/// A vector of floats, in host memory or on a GPU. One thread at a time.
class Tensor {
 public:
  Tensor(std::vector<float> values, std::optional<gpu::Stream> stream)
      : values_(std::move(values)), stream_(std::move(stream)) {
    if (!stream_) return;
    memory_ = stream_->borrow(bytes());
    stream_->copy(ByteList(values_.data(), bytes()), ByteList(memory_.get(), bytes()));
  }

  TensorView view() {
    void* data = stream_ ? static_cast<void*>(memory_.get()) : values_.data();
    return {data, DType::kFloat32, {static_cast<std::int64_t>(values_.size())}, {1}};
  }

  /// Copies the values back from the GPU, if they are there. They are valid once the stream has run
  /// the copy.
  const std::vector<float>& fetch() {
    if (stream_) stream_->copy(ByteList(memory_.get(), bytes()), ByteList(values_.data(), bytes()));
    return values_;
  }

 private:
  [[nodiscard]] std::size_t bytes() const { return values_.size() * sizeof(float); }

  std::vector<float> values_;
  std::optional<gpu::Stream> stream_;
  std::shared_ptr<std::byte> memory_;
};

void wait_for(const std::optional<gpu::Stream>& stream, const Work& last) {
  if (!stream) return;
  const gpu::Event end(stream->device());
  stream->record(end);
  while (!end.has_passed()) std::this_thread::yield();
  // This throws if NCCL has been aborted.
  last.operation->stream_sync->make_stream_wait(stream->handle());
}

}  // namespace

AllreduceCheck check_allreduce(Runtime& runtime, int device, std::size_t bytes, int calls) {
  std::optional<gpu::Stream> stream;
  if (device != kHost) stream.emplace(gpu::Device(gpu::load_api(), device));
  std::vector<float> values(bytes / sizeof(float));
  Tensor output(values, stream);
  for (std::size_t index = 0; index < values.size(); ++index) {
    values[index] = weight_of(runtime.placement().rank) * pattern_at(index);
  }
  Tensor input(std::move(values), stream);

  Request request;
  request.kind = Kind::kAllreduce;
  request.operands.push_back({input.view(), output.view(), {}, device});
  if (stream) request.stream = stream->handle();
  std::vector<double> times;
  Work work;
  for (int call = 0; call < calls; ++call) {
    const auto start = std::chrono::steady_clock::now();
    work = runtime.submit(request, Then::kWait);
    work.wait();
    if (stream) work.operation->stream_sync->make_stream_wait(stream->handle());
    wait_for(stream, work);
    times.push_back(
        std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
  }
  std::sort(times.begin(), times.end());

  const std::vector<float>& sums = output.fetch();
  wait_for(stream, work);
  float weights = 0;
  for (int rank = 0; rank < runtime.placement().size; ++rank) weights += weight_of(rank);
  std::size_t index = 0;
  return {times[times.size() / 2], std::all_of(sums.begin(), sums.end(), [&](float sum) {
            return sum == weights * pattern_at(index++);
          })};
}

}  // namespace roundel::doctor
