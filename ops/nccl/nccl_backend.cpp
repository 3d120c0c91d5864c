#include "ops/nccl/nccl_backend.hpp"

#include "ops/nccl/packing.hpp"

namespace roundel::gpu {
namespace {

using nccl::Table;

constexpr nccl::Type kBytes = nccl::Type::kUInt8;

std::byte* start_of(const ByteList& list) {
  return list.size() == 0 ? nullptr : list.run_at(0).data();
}

bool are_equal(std::span<const ByteList> blocks) {
  return std::all_of(blocks.begin(), blocks.end(),
                     [&](const ByteList& block) { return block.size() == blocks[0].size(); });
}

}  // namespace

Task NcclBackend::allreduce(Reduction reduction, const ByteList& input, const ByteList& output) {
  if (input.size() == 0) co_return;
  const Wire wire = Wire::of(reduction, communicator_->group_size(), half_sums_);
  if (wire.is_direct() && !input.has_several_runs()) {
    co_await reduce_directly(&Table::all_reduce, wire, start_of(input), output);
    co_return;
  }
  const std::size_t count = input.size() / size_of(reduction.input);
  const std::size_t capacity = buffer_.size() / size_of(wire.pack.wire);
  for (std::size_t first = 0; first < count; first += capacity) {
    const Window window{first, std::min(capacity, count - first), buffer_.data()};
    pack(stream(), wire.pack, input, window);
    communicator_->issue(&Table::all_reduce, window.buffer, window.buffer,
                         wire.count_for(window.count), wire.type, wire.op);
    co_await communicator_->finish_call();
    unpack(stream(), wire.unpack, output, window);
  }
}

Task NcclBackend::broadcast(const ByteList& data, std::size_t root) {
  if (data.size() == 0) co_return;
  const bool packs = data.has_several_runs();
  const bool sends = root == communicator_->group_rank();
  const std::size_t capacity = packs ? buffer_.size() : data.size();
  for (std::size_t first = 0; first < data.size(); first += capacity) {
    const Window window{first, data.available(first, capacity),
                        packs ? buffer_.data() : start_of(data)};
    if (packs && sends) pack(stream(), {}, data, window);
    communicator_->issue(&Table::broadcast, window.buffer, window.buffer, window.count, kBytes,
                         static_cast<int>(root));
    co_await communicator_->finish_call();
    if (packs && !sends) unpack(stream(), {}, data, window);
  }
}

// ncclReduceScatter needs equal blocks, so each is padded to a fixed window of the fusion buffer.
// The padding of a short block is uninitialised. It is reduced too, but the result is never read.
Task NcclBackend::reducescatter(Reduction reduction, Blocks blocks, const ByteList& output) {
  const std::size_t count = longest(blocks) / size_of(reduction.input);
  if (count == 0) co_return;
  const Wire wire = Wire::of(reduction, blocks.size(), half_sums_);
  if (wire.is_direct() && blocks.is_one_array && are_equal(blocks)) {
    co_await reduce_directly(&Table::reduce_scatter, wire, start_of(blocks[0]), output);
    co_return;
  }
  const std::size_t capacity = buffer_.size() / size_of(wire.pack.wire) / blocks.size();
  for (std::size_t first = 0; first < count; first += capacity) {
    const std::size_t length = std::min(capacity, count - first);
    const auto window_of = [&](std::size_t group_rank) {
      return Window{first, length, buffer_.data() + group_rank * length * size_of(wire.pack.wire)};
    };
    std::vector<Run> runs;
    for (std::size_t group_rank = 0; group_rank < blocks.size(); ++group_rank) {
      add_runs_to_pack(wire.pack, blocks[group_rank], window_of(group_rank), runs);
    }
    stream().convert(wire.pack, std::move(runs));
    const Window own = window_of(communicator_->group_rank());
    communicator_->issue(&Table::reduce_scatter, buffer_.data(), own.buffer, wire.count_for(length),
                         wire.type, wire.op);
    co_await communicator_->finish_call();
    unpack(stream(), wire.unpack, output, own);
  }
}

// ncclAllGather needs equal blocks in one array. Unequal ones that are each contiguous go as one
// broadcast from each rank, in one launch.
Task NcclBackend::allgather(const ByteList& input, Blocks blocks) {
  if (longest(blocks) == 0) co_return;
  const bool is_even = are_equal(blocks);
  if (is_even ? !blocks.is_one_array : std::ranges::any_of(blocks, &ByteList::has_several_runs)) {
    co_await allgather_through_buffer(input, blocks);
    co_return;
  }
  if (is_even) {
    communicator_->issue(&Table::all_gather, start_of(input), start_of(blocks[0]), input.size(),
                         kBytes);
  } else {
    communicator_->group([&] {
      for (std::size_t root = 0; root < blocks.size(); ++root) {
        const ByteList& block = blocks[root];
        if (block.size() == 0) continue;
        communicator_->issue(&Table::broadcast,
                             start_of(root == communicator_->group_rank() ? input : block),
                             start_of(block), block.size(), kBytes, static_cast<int>(root));
      }
    });
  }
  co_await communicator_->finish_call();
}

// Each block is padded to a fixed window of the fusion buffer, as in reducescatter().
Task NcclBackend::allgather_through_buffer(const ByteList& input, Blocks blocks) {
  constexpr std::size_t kWord = sizeof(WidestWord);
  const std::size_t end = (longest(blocks) + kWord - 1) / kWord * kWord;
  const std::size_t capacity = buffer_.size() / blocks.size() / kWord * kWord;
  for (std::size_t first = 0; first < end; first += capacity) {
    const std::size_t length = std::min(capacity, end - first);
    const auto window_of = [&](std::size_t group_rank) {
      return Window{first, length, buffer_.data() + group_rank * length};
    };
    const Window own = window_of(communicator_->group_rank());
    pack(stream(), {}, input, own);
    communicator_->issue(&Table::all_gather, own.buffer, buffer_.data(), length, kBytes);
    co_await communicator_->finish_call();
    std::vector<Run> runs;
    for (std::size_t group_rank = 0; group_rank < blocks.size(); ++group_rank) {
      add_runs_to_pack({}, blocks[group_rank], window_of(group_rank), runs);
    }
    for (Run& run : runs) std::swap(run.from, run.to);
    stream().convert({}, std::move(runs));
  }
}

// Each run is a message of its own. NCCL matches those between two ranks in order.
Task NcclBackend::alltoall(std::span<const ByteList> outgoing, std::span<const ByteList> incoming) {
  const std::size_t me = communicator_->group_rank();
  stream().copy(outgoing[me], incoming[me]);
  communicator_->group([&] {
    const auto post = [this](auto function, const ByteList& block, std::size_t peer) {
      for (std::size_t offset = 0; offset < block.size();) {
        const std::span<std::byte> run = block.run_at(offset);
        communicator_->issue(function, run.data(), run.size(), kBytes, static_cast<int>(peer));
        offset += run.size();
      }
    };
    for (std::size_t peer = 0; peer < outgoing.size(); ++peer) {
      if (peer == me) continue;
      post(&Table::send, outgoing[peer], peer);
      post(&Table::recv, incoming[peer], peer);
    }
  });
  co_await communicator_->finish_call();
}

Task NcclBackend::reduce_directly(decltype(&Table::all_reduce) function, Wire wire,
                                  const void* input, const ByteList& output) {
  if (wire.pack.shrink != 1) {
    wire.op = communicator_->premultiplied_sum(wire.type, wire.shrink_as_element());
  }
  std::byte* const totals = start_of(output);
  const std::size_t count = output.size() / size_of(wire.pack.wire);
  communicator_->issue(function, input, totals, count, wire.type, wire.op);
  co_await communicator_->finish_call();
  if (wire.unpack.mode != Conversion::Mode::kCopy) {
    stream().convert(wire.unpack, {{totals, totals, count}});
  }
}

}  // namespace roundel::gpu
