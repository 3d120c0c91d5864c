#include "ops/nccl/nccl_backend.hpp"

namespace roundel::gpu {
namespace {

using nccl::Table;

constexpr nccl::Type kBytes = nccl::Type::kUInt8;

/// A tensor of at least this many bytes that needs no cast or scale gets an NCCL call of its own.
/// For a smaller one, packing and unpacking should cost less than the extra call.
constexpr std::size_t kLeastSentInPlace = std::size_t{256} << 10;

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
  const Wire wire = wire_of(reduction);
  if (exchanges(wire)) {
    co_await allreduce_by_exchange(wire, input, output);
  } else if (wire.keeps_type() && !input.has_several_runs()) {
    allreduce_in_place(wire, input.run(0), start_of(output));
  } else if (!wire.is_plain()) {
    co_await allreduce_through_buffer(wire, input, output);
  } else {
    ByteList small_inputs;
    ByteList small_outputs;
    for (std::size_t index = 0; index < input.run_count(); ++index) {
      const std::span<std::byte> run = input.run(index);
      if (run.size() >= kLeastSentInPlace) {
        allreduce_in_place(wire, run, output.run(index).data());
      } else {
        small_inputs.append(run.data(), run.size());
        small_outputs.append(output.run(index).data(), run.size());
      }
    }
    co_await allreduce_through_buffer(wire, small_inputs, small_outputs);
  }
}

void NcclBackend::allreduce_in_place(const Wire& wire, std::span<std::byte> input,
                                     std::byte* output) {
  const std::size_t count = input.size() / size_of(wire.pack.tensor);
  const bool scales_first = wire.pack.mode != Conversion::Mode::kCopy;
  if (scales_first) pipeline_->before().convert(wire.pack, {{input.data(), output, count}});
  pipeline_->call(&Table::all_reduce, scales_first ? output : input.data(), output, count,
                  wire.type, wire.op);
  if (wire.unpack.mode != Conversion::Mode::kCopy) {
    convert_afterwards(wire.unpack, {{output, output, count}});
  }
}

Task NcclBackend::allreduce_through_buffer(const Wire& wire, const ByteList& input,
                                           const ByteList& output) {
  const std::size_t count = packed_count(input, size_of(wire.pack.tensor));
  const std::size_t element = size_of(wire.pack.wire);
  const std::size_t capacity = capacity_for(element);
  for (std::size_t first = 0; first < count; first += capacity) {
    const std::size_t length = std::min(capacity, count - first);
    co_await pipeline_->make_room(length * element);
    const Window window{first, length, pipeline_->take(length * element)};
    pack(pipeline_->before(), wire.pack, input, window);
    pipeline_->call(&Table::all_reduce, window.buffer, window.buffer, wire.count_for(length),
                    wire.type, wire.op);
    unpack_afterwards(wire.unpack, output, window);
  }
}

// Each rank adds up one part of the window, and all then gather the totals. That sends as many
// bytes as a ring does.
Task NcclBackend::allreduce_by_exchange(const Wire& wire, const ByteList& input,
                                        const ByteList& output) {
  constexpr std::size_t kElement = sizeof(Float16);
  const std::size_t ranks = pipeline_->group_size();
  const std::size_t count = packed_count(input, kElement);
  const std::size_t capacity = capacity_for(kElement, 2 * ranks) * ranks;
  const Conversion copy{
      .word_size = kElement, .tensor = wire.pack.tensor, .wire = wire.pack.tensor};
  for (std::size_t first = 0; first < count; first += capacity) {
    const std::size_t part = padded((std::min(capacity, count - first) + ranks - 1) / ranks);
    const std::size_t size = part * kElement;
    co_await pipeline_->make_room(2 * ranks * size);
    const Window window{first, ranks * part, pipeline_->take(ranks * size)};
    pack(pipeline_->before(), wire.pack_halves(), input, window);
    std::byte* const totals = window.buffer + pipeline_->group_rank() * size;
    convert_afterwards(wire.add_halves(ranks, part),
                       {{exchange(window.buffer, size), totals, part}});
    co_await pipeline_->launch();
    pipeline_->call(&Table::all_gather, totals, window.buffer, size, kBytes);
    unpack_afterwards(copy, output, window);
  }
}

Task NcclBackend::broadcast(const ByteList& data, std::size_t root) {
  const auto send = [&](std::byte* bytes, std::size_t size) {
    pipeline_->call(&Table::broadcast, bytes, bytes, size, kBytes, static_cast<int>(root));
  };
  if (!data.has_several_runs()) {
    if (data.size() != 0) send(start_of(data), data.size());
    co_return;
  }
  const bool sends = root == pipeline_->group_rank();
  const std::size_t count = packed_count(data, 1);
  const std::size_t capacity = capacity_for(1);
  for (std::size_t first = 0; first < count; first += capacity) {
    const std::size_t length = std::min(capacity, count - first);
    co_await pipeline_->make_room(length);
    const Window window{first, length, pipeline_->take(length)};
    if (sends) pack(pipeline_->before(), {}, data, window);
    send(window.buffer, length);
    if (!sends) unpack_afterwards({}, data, window);
  }
}

// ncclReduceScatter needs equal blocks, so each is padded to a fixed window of the fusion buffer.
Task NcclBackend::reducescatter(Reduction reduction, Blocks blocks, const ByteList& output) {
  const std::size_t count = longest_packed(blocks, size_of(reduction.input));
  if (count == 0) co_return;
  const Wire wire = wire_of(reduction);
  if (wire.pack.mode == Conversion::Mode::kCopy && blocks.is_one_array && are_equal(blocks)) {
    std::byte* const totals = start_of(output);
    const std::size_t length = output.size() / size_of(reduction.input);
    pipeline_->call(&Table::reduce_scatter, start_of(blocks[0]), totals, length, wire.type,
                    wire.op);
    if (!wire.is_plain()) convert_afterwards(wire.unpack, {{totals, totals, length}});
    co_return;
  }
  const Conversion packing = exchanges(wire) ? wire.pack_halves() : wire.pack;
  const std::size_t parts = (exchanges(wire) ? 2 : 1) * blocks.size();
  const std::size_t capacity = capacity_for(size_of(packing.wire), parts);
  for (std::size_t first = 0; first < count; first += capacity) {
    const std::size_t length = std::min(capacity, count - first);
    const std::size_t size = length * size_of(packing.wire);
    co_await pipeline_->make_room(parts * size);
    std::byte* const terms = pipeline_->take(blocks.size() * size);
    std::vector<Run> runs;
    for (std::size_t group_rank = 0; group_rank < blocks.size(); ++group_rank) {
      add_runs_to_pack(packing, blocks[group_rank], {first, length, terms + group_rank * size},
                       runs);
    }
    pipeline_->before().convert(packing, std::move(runs));
    if (exchanges(wire)) {
      unpack_afterwards(wire.add_halves(blocks.size(), length), output,
                        {first, length, exchange(terms, size)});
    } else {
      const Window own{first, length, terms + pipeline_->group_rank() * size};
      pipeline_->call(&Table::reduce_scatter, terms, own.buffer, wire.count_for(length), wire.type,
                      wire.op);
      unpack_afterwards(wire.unpack, output, own);
    }
  }
}

// ncclAllGather needs equal blocks in one array. Unequal ones that are each contiguous go as one
// broadcast from each rank.
Task NcclBackend::allgather(const ByteList& input, Blocks blocks) {
  if (longest(blocks) == 0) co_return;
  const bool is_even = are_equal(blocks);
  if (is_even ? !blocks.is_one_array : std::ranges::any_of(blocks, &ByteList::has_several_runs)) {
    co_await allgather_through_buffer(input, blocks);
  } else if (is_even) {
    pipeline_->call(&Table::all_gather, start_of(input), start_of(blocks[0]), input.size(), kBytes);
  } else {
    for (std::size_t root = 0; root < blocks.size(); ++root) {
      const ByteList& block = blocks[root];
      if (block.size() == 0) continue;
      pipeline_->call(&Table::broadcast, start_of(root == pipeline_->group_rank() ? input : block),
                      start_of(block), block.size(), kBytes, static_cast<int>(root));
    }
  }
}

// Each block is padded to a fixed window of the fusion buffer, as in reducescatter().
Task NcclBackend::allgather_through_buffer(const ByteList& input, Blocks blocks) {
  const std::size_t count = longest_packed(blocks, 1);
  const std::size_t capacity = capacity_for(1, blocks.size());
  for (std::size_t first = 0; first < count; first += capacity) {
    const std::size_t length = std::min(capacity, count - first);
    co_await pipeline_->make_room(blocks.size() * length);
    std::byte* const all = pipeline_->take(blocks.size() * length);
    const Window own{first, length, all + pipeline_->group_rank() * length};
    pack(pipeline_->before(), {}, input, own);
    pipeline_->call(&Table::all_gather, own.buffer, all, length, kBytes);
    std::vector<Run> runs;
    for (std::size_t group_rank = 0; group_rank < blocks.size(); ++group_rank) {
      add_runs_to_unpack({}, blocks[group_rank], {first, length, all + group_rank * length}, runs);
    }
    convert_afterwards({}, std::move(runs));
  }
}

// Each run is a message of its own. NCCL matches those between two ranks in order.
Task NcclBackend::alltoall(std::span<const ByteList> outgoing, std::span<const ByteList> incoming) {
  const std::size_t me = pipeline_->group_rank();
  const auto post = [this](auto function, const ByteList& block, std::size_t peer) {
    for (std::size_t index = 0; index < block.run_count(); ++index) {
      const std::span<std::byte> run = block.run(index);
      pipeline_->call(function, run.data(), run.size(), kBytes, static_cast<int>(peer));
    }
  };
  for (std::size_t peer = 0; peer < outgoing.size(); ++peer) {
    if (peer == me) continue;
    post(&Table::send, outgoing[peer], peer);
    post(&Table::recv, incoming[peer], peer);
  }
  pipeline_->after(
      [from = outgoing[me], to = incoming[me]](const Stream& stream) { stream.copy(from, to); });
  co_return;
}

Wire NcclBackend::wire_of(const Reduction& reduction) const {
  return Wire::of(reduction, pipeline_->group_size(), half_sums_ == HalfSums::kAsTheyAre);
}

bool NcclBackend::exchanges(const Wire& wire) const {
  return half_sums_ == HalfSums::kExchanged && wire.widens_halves();
}

std::size_t NcclBackend::capacity_for(std::size_t element, std::size_t parts) const {
  const std::size_t most = pipeline_->capacity() / parts / element / kSlot * kSlot;
  return std::min<std::size_t>(most, ConvertBatch::kLongestRun);
}

std::byte* NcclBackend::exchange(const std::byte* terms, std::size_t size) {
  const std::size_t ranks = pipeline_->group_size();
  std::byte* const arrivals = pipeline_->take(ranks * size);
  for (std::size_t peer = 0; peer < ranks; ++peer) {
    pipeline_->call(&Table::send, terms + peer * size, size, kBytes, static_cast<int>(peer));
    pipeline_->call(&Table::recv, arrivals + peer * size, size, kBytes, static_cast<int>(peer));
  }
  return arrivals;
}

void NcclBackend::convert_afterwards(const Conversion& how, std::vector<Run> runs) {
  pipeline_->after([how, runs = std::move(runs)](const Stream& stream) mutable {
    stream.convert(how, std::move(runs));
  });
}

void NcclBackend::unpack_afterwards(const Conversion& how, const ByteList& list, Window window) {
  std::vector<Run> runs;
  add_runs_to_unpack(how, list, window, runs);
  convert_afterwards(how, std::move(runs));
}

}  // namespace roundel::gpu
