#include "ops/nccl/stream.hpp"

#include <fmt/format.h>

#include "ops/nccl/kernels/strided.hpp"

namespace roundel::gpu {
namespace {

std::uintptr_t address_of(const void* data) { return reinterpret_cast<std::uintptr_t>(data); }

/// The widest word that divides every number which has been OR-ed into `numbers`.
std::size_t widest_word(std::uintptr_t numbers) {
  numbers |= sizeof(WidestWord);
  return numbers & (~numbers + 1);
}

/// Restates a copy in the widest words that all of its runs allow. They matter only for elements
/// that the kernel cannot take 16 bytes at a time.
void widen_words(Conversion& copy, std::vector<Run>& runs) {
  std::uintptr_t numbers = sizeof(std::uint64_t);
  for (const Run& run : runs) {
    numbers |= address_of(run.from) | address_of(run.to) | run.count * copy.word_size;
  }
  const std::size_t word = widest_word(numbers);
  for (Run& run : runs) run.count = run.count * copy.word_size / word;
  copy.word_size = static_cast<std::uint8_t>(word);
}

}  // namespace

Event::Event(const Device& device, bool is_timed) : device_(device) {
  EventHandle handle = nullptr;
  device.call(&Api::create_event, handle, is_timed);
  handle_.reset(handle,
                [device](EventHandle owned) { device.attempt(&Api::destroy_event, owned); });
}

bool Event::has_passed() const {
  const Status status = device_.attempt(&Api::query, handle_.get());
  if (status == Status::kNotReady) return false;
  device_.check(status);
  return true;
}

double Event::seconds_since(const Event& earlier) const {
  float milliseconds = 0;
  device_.call(&Api::elapsed, milliseconds, earlier.handle_.get(), handle_.get());
  return milliseconds / 1000.0;
}

Event EventPool::take() {
  const std::lock_guard lock(mutex_);
  if (spare_.empty()) return Event(device_);
  Event event = std::move(spare_.back());
  spare_.pop_back();
  return event;
}

void EventPool::give(Event event) noexcept {
  const std::lock_guard lock(mutex_);
  if (spare_.size() < kMostSpare) spare_.push_back(std::move(event));
}

Stream::Stream(const Device& device) : device_(device) {
  StreamHandle handle = nullptr;
  device.call(&Api::create_stream, handle);
  handle_.reset(handle,
                [device](StreamHandle owned) { device.attempt(&Api::destroy_stream, owned); });
}

Stream::Stream(const Device& device, StreamHandle handle)
    : device_(device), handle_(std::shared_ptr<void>(), handle) {}

CaptureId Stream::capture() const {
  CaptureId capture = kNoCapture;
  device_.call(&Api::capture_of, handle(), capture);
  return capture;
}

void Stream::record(const Event& event) const {
  device_.call(&Api::record, event.handle_.get(), handle());
}

void Stream::wait(const Event& event) const {
  device_.call(&Api::wait, handle(), event.handle_.get());
}

std::byte* Stream::allocate(std::size_t size) const {
  if (size == 0) return nullptr;
  void* data = nullptr;
  const Status status = device_.attempt(&Api::allocate_async, data, size, handle());
  if (status == Status::kOutOfMemory) {
    throw CollectiveError(
        fmt::format("cuda:{} has no room for {} bytes of a result or a contiguous copy; Roundel "
                    "cannot use memory that the framework has cached, so release some, for example "
                    "with torch.cuda.empty_cache()",
                    device_.ordinal(), size));
  }
  device_.check(status);
  return static_cast<std::byte*>(data);
}

void Stream::prime_pool() const {
  constexpr std::size_t kSize = std::size_t{16} << 20;
  void* data = nullptr;
  if (device_.attempt(&Api::allocate_async, data, kSize, handle()) == Status::kSuccess) {
    free(static_cast<std::byte*>(data));
  }
}

void Stream::free(std::byte* data) const {
  if (data != nullptr) device_.attempt(&Api::free_async, data, handle());
}

std::shared_ptr<std::byte> Stream::borrow(std::size_t size) const {
  return {allocate(size), [stream = *this](std::byte* data) { stream.free(data); }};
}

void Stream::clear(std::span<std::byte> bytes) const {
  if (!bytes.empty()) device_.call(&Api::clear, bytes.data(), bytes.size(), handle());
}

void Stream::fill(std::span<std::byte> bytes, std::uint64_t word) const {
  convert({.mode = Conversion::Mode::kFill,
           .tensor = DType::kUInt64,
           .wire = DType::kUInt64,
           .filler = word},
          {{bytes.data(), bytes.data(), bytes.size() / sizeof word}});
}

void Stream::copy(const ByteList& from, const ByteList& to) const {
  for (std::size_t done = 0; done < from.size();) {
    const std::span<std::byte> source = from.run_at(done);
    const std::span<std::byte> destination = to.run_at(done);
    const std::size_t size = std::min(source.size(), destination.size());
    if (source.data() != destination.data()) {
      device_.call(&Api::copy, destination.data(), source.data(), size, handle());
    }
    done += size;
  }
}

void Stream::copy(const TensorView& from, const TensorView& to) const {
  if (count_of(from.shape) == 0) return;
  const std::size_t element = size_of(from.dtype);
  const std::size_t word = widest_word(address_of(from.data) | address_of(to.data) | element);
  const auto words = static_cast<std::int64_t>(element / word);
  StridedCopy parameters{.from = from.data, .to = to.data};
  parameters.word_size = static_cast<std::uint32_t>(word);
  parameters.add({words, 1, 1});
  for (std::size_t dim = from.shape.size(); dim-- > 0;) {
    parameters.add({from.shape[dim], from.strides[dim] * words, to.strides[dim] * words});
  }
  device_.call(&Api::copy_strided, parameters, handle());
}

void Stream::convert(Conversion conversion, std::vector<Run> runs) const {
  if (conversion.mode == Conversion::Mode::kCopy) widen_words(conversion, runs);
  const KernelSizes sizes = KernelSizes::of(conversion);
  ConvertBatch batch{conversion};
  const auto launch = [&] {
    device_.call(&Api::convert, batch, handle());
    batch.size = batch.tiles = 0;
  };
  for (const Run& run : runs) {
    for (std::size_t done = 0; done < run.count; done += ConvertBatch::kLongestRun) {
      const std::size_t count = std::min<std::size_t>(run.count - done, ConvertBatch::kLongestRun);
      batch.add(run.from + done * sizes.from, run.to + done * sizes.to,
                static_cast<std::uint32_t>(count), sizes.tile);
      if (batch.size == ConvertBatch::kMostRuns) launch();
    }
  }
  if (batch.size != 0) launch();
}

}  // namespace roundel::gpu
