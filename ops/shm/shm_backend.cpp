// The algorithms here run in the phases of a Lockstep; lockstep.hpp defines phase, ring, chunk and
// slice. To *stage* data is to copy it into shared memory.
//
// A *peer slice* is the slice of one rank's buffer that is set aside for one peer. Where a peer
// slice has a single reader, that reader writes its reply over what it has just read. A cache line
// then moves between cores once for each use. A fresh line would move twice: to be written, and to
// be read.
#include "ops/shm/shm_backend.hpp"

#include "ops/cpu/reduce.hpp"

namespace roundel::shm {
namespace {

// The most bytes that a one-shot allreduce reads from all peers together. Up to here, saving a
// barrier outweighs having every rank repeat the whole reduction.
constexpr std::size_t kOneShotLimit = std::size_t{16} << 10;

}  // namespace

ShmBackend::ShmBackend(std::shared_ptr<Lockstep> lockstep)
    : lockstep_(std::move(lockstep)),
      me_(lockstep_->group_rank()),
      group_size_(lockstep_->group_size()),
      sources_(group_size_) {}

Task ShmBackend::allreduce(Reduction reduction, const ByteList& input, const ByteList& output) {
  if (input.size() * (group_size_ - 1) <= kOneShotLimit && input.size() <= lockstep_->chunk()) {
    return allreduce_one_shot(reduction, input, output);
  }
  return allreduce_two_shot(reduction, input, output);
}

// One-shot allreduce, with a single barrier: every rank stages its whole input, and then reduces
// all the ranks' inputs itself.
Task ShmBackend::allreduce_one_shot(Reduction reduction, const ByteList& input,
                                    const ByteList& output) {
  input.read(0, input.size(), lockstep_->buffer_for(input.size(), me_, 0));
  co_await lockstep_->advance();
  for (std::size_t group_rank = 0; group_rank < group_size_; ++group_rank) {
    sources_[group_rank] = lockstep_->buffer_for(input.size(), group_rank, 1);
  }
  cpu::reduce_lists(reduction, sources_, me_, {&input, 0}, {&output, 0}, {},
                    input.size() / size_of(reduction.input));
}

// Two-shot allreduce: a pipelined reduce-scatter + allgather. The input is cut into chunks, and
// each chunk into one slice for each rank, which is that slice's *owner*. A chunk takes three
// phases:
//   stage   every rank copies the slices that it does not own into its peer slices;
//   reduce  each owner reduces its slice, into its output and over the staged copies;
//   gather  every rank copies the totals out of its peer slices.
//
//              phase 0   phase 1   phase 2   phase 3   phase 4
//   chunk 0    stage     reduce    gather
//   chunk 1              stage     reduce    gather
//   chunk 2                        stage     reduce    gather
//
// One pass over a buffer gathers chunk i and stages chunk i + 2. So even and odd chunks have one
// buffer each, and the rings turn only at the first two barriers. A rank never stages its own
// slice.
Task ShmBackend::allreduce_two_shot(Reduction reduction, const ByteList& input,
                                    const ByteList& output) {
  const std::size_t element = size_of(reduction.input);
  const std::size_t chunk = lockstep_->chunk();
  const std::size_t chunks = (input.size() + chunk - 1) / chunk;
  const auto slice_of = [&](const ByteList& list, std::size_t index, std::size_t owner) {
    // A short last chunk is divided evenly too, or a short input would have a single owner.
    const std::size_t row = group_size_ * kCacheLine;
    const std::size_t slice = (list.available(index * chunk, chunk) + row - 1) / row * kCacheLine;
    return ByteRange{&list, index * chunk + owner * slice, slice};
  };

  for (std::size_t phase = 0; phase < chunks + 2; ++phase) {
    if (phase > 0) co_await lockstep_->advance(phase <= 2 ? Ring::kTurn : Ring::kStay);
    const auto turns_ago_of = [phase](std::size_t index) {
      return (phase < 2 ? phase : 2) - index % 2;
    };
    for (std::size_t owner = 0; owner < group_size_; ++owner) {
      if (owner == me_) continue;
      exchange_bytes(peer_slice(me_, owner, turns_ago_of(phase)), slice_of(input, phase, owner),
                     phase >= 2 ? slice_of(output, phase - 2, owner) : ByteRange());
    }
    if (phase == 0 || phase > chunks) continue;
    const ByteRange own = slice_of(output, phase - 1, me_);
    const std::size_t turns_ago = turns_ago_of(phase - 1);
    for (std::size_t other = 0; other < group_size_; ++other) {
      sources_[other] = peer_slice(other, me_, turns_ago);
    }
    const std::size_t neighbour = (me_ + 1) % group_size_;
    const std::size_t first = own.offset / element;
    cpu::reduce_lists(reduction, sources_, me_, {&input, first}, {&output, first},
                      {peer_slice(neighbour, me_, turns_ago), me_}, own.size() / element);
    for (std::size_t other = 0; other < group_size_; ++other) {
      if (other != me_ && other != neighbour) {
        exchange_bytes(peer_slice(other, me_, turns_ago), own, {});
      }
    }
  }
}

// Direct reduce-scatter. In each phase a rank stages one slice of each peer's block, and after the
// barrier it reduces the slices that the peers have staged for it.
Task ShmBackend::reducescatter(Reduction reduction, Blocks blocks, const ByteList& output) {
  const std::size_t element = size_of(reduction.input);
  const std::size_t slice = lockstep_->slice();
  const std::size_t end = longest(blocks);
  for (std::size_t phase = 0; phase * slice < end; ++phase) {
    const std::size_t offset = phase * slice;
    for (std::size_t other = 0; other < group_size_; ++other) {
      if (other != me_) {
        exchange_bytes(held_slice(other, phase), {&blocks[other], offset, slice}, {});
      }
    }
    co_await lockstep_->advance(phase == 0 ? Ring::kTurn : Ring::kStay);
    for (std::size_t other = 0; other < group_size_; ++other) {
      sources_[other] = held_slice(other, phase + 1);
    }
    cpu::reduce_lists(reduction, sources_, me_, {&blocks[me_], offset / element},
                      {&output, offset / element}, {nullptr, me_},
                      blocks[me_].available(offset, slice) / element);
  }
}

Task ShmBackend::broadcast(const ByteList& data, std::size_t root) {
  // The broadcast is pipelined: the root stages one piece while the other ranks copy out the one
  // before. Pieces are smaller than a chunk so that this overlap starts sooner.
  const std::size_t piece = std::max(lockstep_->slice(), lockstep_->chunk() / 4);
  for (std::size_t offset = 0; offset < data.size(); offset += piece) {
    if (me_ == root) {
      exchange_bytes(lockstep_->buffer_for(data.size(), me_, 0), {&data, offset, piece}, {});
    }
    co_await lockstep_->advance();
    if (me_ != root) data.write(offset, piece, lockstep_->buffer_for(data.size(), root, 1));
  }
}

// In each phase a rank stages one chunk of its input, and after the barrier every peer copies it
// out.
Task ShmBackend::allgather(const ByteList& input, Blocks blocks) {
  const std::size_t chunk = lockstep_->chunk();
  const std::size_t end = longest(blocks);
  if (group_size_ == 2 && end > Lockstep::InlinePayload::kBytes) {  // staged data has one reader
    const std::array copies{input, input};
    co_await alltoall(copies, blocks);
    co_return;
  }
  for (std::size_t offset = 0; offset < end; offset += chunk) {
    exchange_bytes(lockstep_->buffer_for(end, me_, 0), {&input, offset, chunk}, {});
    input.copy_to(blocks[me_], offset, chunk);
    co_await lockstep_->advance();
    for (std::size_t other = 0; other < group_size_; ++other) {
      if (other != me_) blocks[other].write(offset, chunk, lockstep_->buffer_for(end, other, 1));
    }
  }
}

// Direct exchange. In each phase, for each peer, a rank copies out the slice that the peer staged
// in the phase before, and stages its own next slice in the same memory.
Task ShmBackend::alltoall(std::span<const ByteList> outgoing, std::span<const ByteList> incoming) {
  const std::size_t slice = lockstep_->slice();
  // A rank knows only its own blocks' sizes, so the first phase also shares the longest of them.
  // That fixes the number of phases.
  std::size_t end = lockstep_->payload(me_, 0).length = longest(outgoing);
  for (std::size_t phase = 0;; ++phase) {
    const std::size_t offset = phase * slice;
    for (std::size_t other = 0; other < group_size_; ++other) {
      if (other == me_) continue;
      exchange_bytes(held_slice(other, phase), {&outgoing[other], offset, slice},
                     phase > 0 ? ByteRange{&incoming[other], offset - slice, slice} : ByteRange());
    }
    if (phase > 0 && offset >= end) break;
    auto arrival = lockstep_->advance(phase == 0 ? Ring::kTurn : Ring::kStay);
    outgoing[me_].copy_to(incoming[me_], offset, slice);  // while the others finish
    co_await arrival;
    for (std::size_t other = 0; phase == 0 && other < group_size_; ++other) {
      end = std::max<std::size_t>(end, lockstep_->payload(other, 1).length);
    }
  }
}

std::byte* ShmBackend::peer_slice(std::size_t from, std::size_t to, std::size_t turns_ago) const {
  return lockstep_->buffer(from, turns_ago) + to * lockstep_->slice();
}

std::byte* ShmBackend::held_slice(std::size_t other, std::size_t phase) const {
  const std::size_t turns_ago = phase == 0 ? 0 : 1;
  return phase % 2 == 0 ? peer_slice(me_, other, turns_ago) : peer_slice(other, me_, turns_ago);
}

}  // namespace roundel::shm
