#include "ops/shm/shm_backend.hpp"

#include "ops/cpu/reduce.hpp"

namespace roundel::shm {
namespace {

// Up to this many bytes from all the others together, a saved step outweighs the repeated sums.
constexpr std::size_t kWholeLimit = std::size_t{16} << 10;

}  // namespace

ShmBackend::ShmBackend(std::shared_ptr<Lockstep> lockstep)
    : lockstep_(std::move(lockstep)),
      me_(lockstep_->member()),
      members_(lockstep_->members()),
      sources_(members_) {}

Task ShmBackend::allreduce(Reduction reduction, const ByteList& input, const ByteList& output) {
  if (input.size() * (members_ - 1) <= kWholeLimit && input.size() <= lockstep_->chunk()) {
    return allreduce_whole(reduction, input, output);
  }
  return allreduce_sliced(reduction, input, output);
}

// One step: every member stages all of its input, and reduces all of everyone's.
Task ShmBackend::allreduce_whole(Reduction reduction, const ByteList& input,
                                 const ByteList& output) {
  input.read(0, input.size(), lockstep_->own_slot().data);
  co_await lockstep_->advance();
  cpu::reduce_lists(reduction, staged_at(0), me_, {&input, 0}, {&output, 0}, nullptr,
                    input.size() / size_of(reduction.input));
}

// The input is cut into chunks, and each chunk into a slice for each member, its owner. A chunk
// takes three steps, and each step works on three chunks:
//   stage    every member copies the slices that it does not own into its slot;
//   reduce   each owner combines its slice, into its output and over its neighbour's staged copy;
//   collect  every member copies the other owners' totals out.
// A member's own slice is never staged, and a total lands on lines that its owner has just read.
Task ShmBackend::allreduce_sliced(Reduction reduction, const ByteList& input,
                                  const ByteList& output) {
  const std::size_t element = size_of(reduction.input);
  const std::size_t chunk = lockstep_->chunk();
  const std::size_t chunks = (input.size() + chunk - 1) / chunk;
  // The last chunk is shared out evenly too, or a short input would have a single owner.
  const auto slice_of = [&](std::size_t index) {
    const std::size_t row = members_ * kCacheLine;
    return (input.available(index * chunk, chunk) + row - 1) / row * kCacheLine;
  };
  const auto neighbour = [&](std::size_t owner) { return (owner + 1) % members_; };

  for (std::size_t step = 0; step < chunks + 2; ++step) {
    if (step > 0) co_await lockstep_->advance();
    for (std::size_t owner = 0; owner < members_; ++owner) {
      if (owner == me_) continue;
      if (step >= 2) {
        const std::size_t slice = slice_of(step - 2);
        output.write((step - 2) * chunk + owner * slice, slice,
                     lockstep_->slot(neighbour(owner), 2).data + owner * slice);
      }
      const std::size_t slice = slice_of(step);
      input.read(step * chunk + owner * slice, slice, lockstep_->own_slot().data + owner * slice);
    }
    if (step >= 1 && step <= chunks) {
      const std::size_t slice = slice_of(step - 1);
      const std::size_t offset = (step - 1) * chunk + me_ * slice;
      cpu::reduce_lists(reduction, staged_at(me_ * slice), me_, {&input, offset / element},
                        {&output, offset / element},
                        lockstep_->slot(neighbour(me_), 1).data + me_ * slice,
                        input.available(offset, slice) / element);
    }
  }
}

Task ShmBackend::reducescatter(Reduction reduction, std::span<const ByteList> blocks,
                               const ByteList& output) {
  const std::size_t element = size_of(reduction.input);
  const std::size_t slice = lockstep_->slice();
  const std::size_t end = longest(blocks);
  for (std::size_t offset = 0; offset < end; offset += slice) {
    stage_slices(blocks, offset);
    co_await lockstep_->advance();
    cpu::reduce_lists(reduction, staged_at(me_ * slice), me_, {&blocks[me_], offset / element},
                      {&output, offset / element}, nullptr,
                      blocks[me_].available(offset, slice) / element);
  }
}

Task ShmBackend::broadcast(const ByteList& data, std::size_t root) {
  // The root stages one slice while the others copy the last, so short pieces overlap sooner.
  const std::size_t piece = std::max(lockstep_->slice(), lockstep_->chunk() / 4);
  for (std::size_t offset = 0; offset < data.size(); offset += piece) {
    if (me_ == root) data.read(offset, piece, lockstep_->own_slot().data);
    co_await lockstep_->advance();
    if (me_ != root) data.write(offset, piece, lockstep_->slot(root, 1).data);
  }
}

Task ShmBackend::allgather(const ByteList& input, std::span<const ByteList> blocks) {
  const std::size_t chunk = lockstep_->chunk();
  const std::size_t end = longest(blocks);
  for (std::size_t offset = 0; offset < end; offset += chunk) {
    input.read(offset, chunk, lockstep_->own_slot().data);
    input.copy_to(blocks[me_], offset, chunk);
    co_await lockstep_->advance();
    for (std::size_t other = 0; other < members_; ++other) {
      if (other != me_) blocks[other].write(offset, chunk, lockstep_->slot(other, 1).data);
    }
  }
}

Task ShmBackend::alltoall(std::span<const ByteList> outgoing, std::span<const ByteList> incoming) {
  const std::size_t slice = lockstep_->slice();
  // Only the first step tells every member how many steps the longest block needs.
  std::size_t end = longest(outgoing);
  for (std::size_t offset = 0; offset == 0 || offset < end; offset += slice) {
    *lockstep_->own_slot().length = end;
    stage_slices(outgoing, offset);
    outgoing[me_].copy_to(incoming[me_], offset, slice);
    co_await lockstep_->advance();
    for (std::size_t other = 0; other < members_; ++other) {
      if (other == me_) continue;
      const Lockstep::Slot slot = lockstep_->slot(other, 1);
      end = std::max<std::size_t>(end, *slot.length);
      incoming[other].write(offset, slice, slot.data + me_ * slice);
    }
  }
}

void ShmBackend::stage_slices(std::span<const ByteList> blocks, std::size_t offset) {
  const std::size_t slice = lockstep_->slice();
  for (std::size_t other = 0; other < members_; ++other) {
    if (other != me_) blocks[other].read(offset, slice, lockstep_->own_slot().data + other * slice);
  }
}

std::span<const std::byte*> ShmBackend::staged_at(std::size_t offset) {
  for (std::size_t member = 0; member < members_; ++member) {
    sources_[member] = lockstep_->slot(member, 1).data + offset;
  }
  return sources_;
}

}  // namespace roundel::shm
