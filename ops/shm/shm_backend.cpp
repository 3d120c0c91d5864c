// A cell is the slice of one member's slot that is for one other member. Where a cell has a single
// reader, that reader writes its answer over what it has just read. A cache line then changes cores
// once for each use, where fresh lines would do so twice: to be written, and to be read.
#include "ops/shm/shm_backend.hpp"

#include "ops/cpu/reduce.hpp"

namespace roundel::shm {
namespace {

// Up to this many bytes from all the others together, a saved step outweighs the repeated sums.
constexpr std::size_t kWholeLimit = std::size_t{16} << 10;

}  // namespace

ShmBackend::ShmBackend(std::shared_ptr<Lockstep> lockstep)
    : lockstep_(std::move(lockstep)),
      me_(lockstep_->group_rank()),
      group_size_(lockstep_->group_size()),
      sources_(group_size_) {}

Task ShmBackend::allreduce(Reduction reduction, const ByteList& input, const ByteList& output) {
  if (input.size() * (group_size_ - 1) <= kWholeLimit && input.size() <= lockstep_->chunk()) {
    return allreduce_whole(reduction, input, output);
  }
  return allreduce_sliced(reduction, input, output);
}

// One step: every member stages all of its input, and reduces all of everyone's.
Task ShmBackend::allreduce_whole(Reduction reduction, const ByteList& input,
                                 const ByteList& output) {
  input.read(0, input.size(), lockstep_->buffer_for(input.size(), me_, 0));
  co_await lockstep_->advance();
  for (std::size_t group_rank = 0; group_rank < group_size_; ++group_rank) {
    sources_[group_rank] = lockstep_->buffer_for(input.size(), group_rank, 1);
  }
  cpu::reduce_lists(reduction, sources_, me_, {&input, 0}, {&output, 0}, {},
                    input.size() / size_of(reduction.input));
}

// The input is cut into chunks, and each chunk into a slice for each member, its owner. A chunk
// takes three steps:
//   stage    every member copies the slices that it does not own into its cells;
//   reduce   each owner combines its slice, into its output and over the staged copies;
//   collect  every member copies the totals out of its cells, and stages a later chunk as it goes.
// So even and odd chunks have a slot each, and a member's own slice is never staged.
Task ShmBackend::allreduce_sliced(Reduction reduction, const ByteList& input,
                                  const ByteList& output) {
  const std::size_t element = size_of(reduction.input);
  const std::size_t chunk = lockstep_->chunk();
  const std::size_t chunks = (input.size() + chunk - 1) / chunk;
  const auto slice_of = [&](const ByteList& list, std::size_t index, std::size_t owner) {
    // The last chunk is shared out evenly too, or a short input would have a single owner.
    const std::size_t row = group_size_ * kCacheLine;
    const std::size_t slice = (list.available(index * chunk, chunk) + row - 1) / row * kCacheLine;
    return ByteRange{&list, index * chunk + owner * slice, slice};
  };

  for (std::size_t step = 0; step < chunks + 2; ++step) {
    if (step > 0) co_await lockstep_->advance(step <= 2 ? Slots::kTurn : Slots::kStay);
    const auto age_of = [step](std::size_t index) { return (step < 2 ? step : 2) - index % 2; };
    for (std::size_t owner = 0; owner < group_size_; ++owner) {
      if (owner == me_) continue;
      trade(cell(me_, owner, age_of(step)), slice_of(input, step, owner),
            step >= 2 ? slice_of(output, step - 2, owner) : ByteRange());
    }
    if (step == 0 || step > chunks) continue;
    const ByteRange own = slice_of(output, step - 1, me_);
    const std::size_t age = age_of(step - 1);
    for (std::size_t other = 0; other < group_size_; ++other)
      sources_[other] = cell(other, me_, age);
    const std::size_t neighbour = (me_ + 1) % group_size_;
    const std::size_t first = own.offset / element;
    cpu::reduce_lists(reduction, sources_, me_, {&input, first}, {&output, first},
                      {cell(neighbour, me_, age), me_}, own.size() / element);
    for (std::size_t other = 0; other < group_size_; ++other) {
      if (other != me_ && other != neighbour) trade(cell(other, me_, age), own, {});
    }
  }
}

Task ShmBackend::reducescatter(Reduction reduction, std::span<const ByteList> blocks,
                               const ByteList& output) {
  const std::size_t element = size_of(reduction.input);
  const std::size_t slice = lockstep_->slice();
  const std::size_t end = longest(blocks);
  for (std::size_t step = 0; step * slice < end; ++step) {
    const std::size_t offset = step * slice;
    for (std::size_t other = 0; other < group_size_; ++other) {
      if (other != me_) trade(held_cell(other, step), {&blocks[other], offset, slice}, {});
    }
    co_await lockstep_->advance(step == 0 ? Slots::kTurn : Slots::kStay);
    for (std::size_t other = 0; other < group_size_; ++other) {
      sources_[other] = held_cell(other, step + 1);
    }
    cpu::reduce_lists(reduction, sources_, me_, {&blocks[me_], offset / element},
                      {&output, offset / element}, {nullptr, me_},
                      blocks[me_].available(offset, slice) / element);
  }
}

Task ShmBackend::broadcast(const ByteList& data, std::size_t root) {
  // The root stages one slice while the others copy the last, so short pieces overlap sooner.
  const std::size_t piece = std::max(lockstep_->slice(), lockstep_->chunk() / 4);
  for (std::size_t offset = 0; offset < data.size(); offset += piece) {
    if (me_ == root) trade(lockstep_->buffer_for(data.size(), me_, 0), {&data, offset, piece}, {});
    co_await lockstep_->advance();
    if (me_ != root) data.write(offset, piece, lockstep_->buffer_for(data.size(), root, 1));
  }
}

Task ShmBackend::allgather(const ByteList& input, std::span<const ByteList> blocks) {
  const std::size_t chunk = lockstep_->chunk();
  const std::size_t end = longest(blocks);
  if (group_size_ == 2 && end > Lockstep::Note::kBytes) {  // what is staged has a single reader
    const std::array copies{input, input};
    co_await alltoall(copies, blocks);
    co_return;
  }
  for (std::size_t offset = 0; offset < end; offset += chunk) {
    trade(lockstep_->buffer_for(end, me_, 0), {&input, offset, chunk}, {});
    input.copy_to(blocks[me_], offset, chunk);
    co_await lockstep_->advance();
    for (std::size_t other = 0; other < group_size_; ++other) {
      if (other != me_) blocks[other].write(offset, chunk, lockstep_->buffer_for(end, other, 1));
    }
  }
}

Task ShmBackend::alltoall(std::span<const ByteList> outgoing, std::span<const ByteList> incoming) {
  const std::size_t slice = lockstep_->slice();
  // Only the first step tells every member how many steps the longest block needs.
  std::size_t end = lockstep_->note(me_, 0).length = longest(outgoing);
  for (std::size_t step = 0;; ++step) {
    const std::size_t offset = step * slice;
    for (std::size_t other = 0; other < group_size_; ++other) {
      if (other == me_) continue;
      trade(held_cell(other, step), {&outgoing[other], offset, slice},
            step > 0 ? ByteRange{&incoming[other], offset - slice, slice} : ByteRange());
    }
    if (step > 0 && offset >= end) break;
    auto arrival = lockstep_->advance(step == 0 ? Slots::kTurn : Slots::kStay);
    outgoing[me_].copy_to(incoming[me_], offset, slice);  // while the others finish
    co_await arrival;
    for (std::size_t other = 0; step == 0 && other < group_size_; ++other) {
      end = std::max<std::size_t>(end, lockstep_->note(other, 1).length);
    }
  }
}

std::byte* ShmBackend::cell(std::size_t from, std::size_t to, std::size_t age) const {
  return lockstep_->slot(from, age) + to * lockstep_->slice();
}

std::byte* ShmBackend::held_cell(std::size_t other, std::size_t step) const {
  const std::size_t age = step == 0 ? 0 : 1;
  return step % 2 == 0 ? cell(me_, other, age) : cell(other, me_, age);
}

}  // namespace roundel::shm
