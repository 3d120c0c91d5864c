// What a simulated NCCL launch does on its stream.
//
// Letters between two processes are numbered in the order of their launches, on whichever
// communicator, and each says which call it belongs to. So ranks that launch in different orders,
// or with different arguments, are caught at once instead of hanging.
#pragma once

#include "tests/support/simulated_gpu/simulated_gpu.hpp"

namespace roundel::test {

/// A plain value.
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
  std::vector<std::filesystem::path> letters_out{};
  std::vector<std::filesystem::path> letters_in{};  // by member, for a collective

  [[nodiscard]] bool is_collective() const { return kind != Kind::kSend && kind != Kind::kRecv; }
  [[nodiscard]] std::size_t input_size() const;
  [[nodiscard]] std::size_t output_size() const;
  /// Whether the two buffers overlap in any way but the one that NCCL takes for "in place".
  [[nodiscard]] bool overlaps_wrongly() const;
};

/// Returns false if the members' calls differed. It gives up, leaving garbage, once `is_aborted`.
bool run_nccl_kernel(SimulatedGpu& gpu, const Queue& queue, const std::vector<NcclCall>& calls,
                     const std::atomic<bool>& is_aborted, const std::atomic<bool>& is_cut_off);

}  // namespace roundel::test
