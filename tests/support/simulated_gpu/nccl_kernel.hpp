// What a simulated NCCL launch does on its stream.
//
// Messages between two processes are numbered in launch order, across all communicators, and each
// says which call it belongs to. So ranks that launch in different orders, or with different
// arguments, are caught at once instead of hanging.
#pragma once

#include <span>

#include "tests/support/simulated_gpu/simulated_gpu.hpp"

namespace roundel::test {

/// The arguments of one NCCL collective, send or receive. A plain value.
struct NcclCall {
  enum class Kind : std::uint8_t {
    kAllReduce,
    kReduceScatter,
    kBroadcast,
    kAllGather,
    kSend,
    kRecv
  };

  Kind kind;
  const void* input;
  void* output;
  std::size_t count;
  gpu::nccl::Type type;
  gpu::nccl::Op op = gpu::nccl::Op::kSum;
  int peer = 0;  // or the root

  // Filled in at the launch.
  std::size_t group_size = 0;
  std::size_t group_rank = 0;
  std::string communicator{};
  bool is_captured = false;
  std::ptrdiff_t registered_offset = -1;
  std::vector<std::filesystem::path> outgoing_files{};
  std::vector<std::filesystem::path> incoming_files{};  // by group rank, for a collective

  [[nodiscard]] bool is_collective() const { return kind != Kind::kSend && kind != Kind::kRecv; }
  [[nodiscard]] std::size_t input_size() const;
  [[nodiscard]] std::size_t output_size() const;
  /// Where its buffers begin in the registered one, or -1 unless they lie there. It is 0 for any
  /// such send or receive, whose offsets need not agree.
  [[nodiscard]] std::ptrdiff_t offset_in(std::span<const std::byte> registered) const;
  /// What this rank would send if NCCL used a ring.
  [[nodiscard]] std::size_t bytes_sent() const;
  /// Whether the two buffers overlap in any way but the one that NCCL takes for "in place".
  [[nodiscard]] bool overlaps_wrongly() const;
};

/// Sends and receives the data of `calls`, and writes their outputs. Returns false if the ranks'
/// calls differed. Once `is_aborted` is set it gives up, and leaves garbage.
bool run_nccl_kernel(SimulatedGpu& gpu, const Queue& queue, const std::vector<NcclCall>& calls,
                     const std::atomic<bool>& is_aborted, const std::atomic<bool>& is_cut_off);

}  // namespace roundel::test
