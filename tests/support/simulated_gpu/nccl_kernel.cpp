#include "tests/support/simulated_gpu/nccl_kernel.hpp"

#include <fmt/format.h>

#include <cstring>

#include "tests/support/simulated_gpu/message_files.hpp"
#include "tests/support/simulated_gpu/nccl_arithmetic.hpp"

namespace roundel::test {
namespace {

using Kind = NcclCall::Kind;

/// The first line of a message, which describes the call. Sender and receiver must agree on it.
std::string header_of(const NcclCall& call) {
  return fmt::format(
      "communicator {}, kind {}, count {}, type {}, op {}, root {}, captured {}, registered at "
      "{}\n",
      call.communicator, call.is_collective() ? static_cast<int>(call.kind) : -1, call.count,
      static_cast<int>(call.type), static_cast<int>(call.op), call.is_collective() ? call.peer : 0,
      call.is_captured, call.registered_offset);
}

std::string result_of(const NcclCall& call, const std::vector<std::string>& received) {
  std::string concatenated;
  switch (call.kind) {
    case Kind::kAllReduce: return reduce_like_nccl(call.type, call.op, received);
    case Kind::kReduceScatter:
      return reduce_like_nccl(call.type, call.op, received)
          .substr(call.group_rank * call.output_size(), call.output_size());
    case Kind::kBroadcast: return received[static_cast<std::size_t>(call.peer)];
    default:
      for (const std::string& part : received) concatenated += part;
      return concatenated;
  }
}

}  // namespace

std::size_t NcclCall::input_size() const {
  if (kind == Kind::kRecv || (kind == Kind::kBroadcast && peer != static_cast<int>(group_rank)))
    return 0;
  return count * size_of(type) * (kind == Kind::kReduceScatter ? group_size : 1);
}

std::size_t NcclCall::output_size() const {
  return kind == Kind::kSend ? 0
                             : count * size_of(type) * (kind == Kind::kAllGather ? group_size : 1);
}

std::ptrdiff_t NcclCall::offset_in(std::span<const std::byte> registered) const {
  const void* const whole = kind == Kind::kReduceScatter || kind == Kind::kSend ? input : output;
  const std::uintptr_t offset =
      reinterpret_cast<std::uintptr_t>(whole) - reinterpret_cast<std::uintptr_t>(registered.data());
  if (offset >= registered.size()) return -1;
  return is_collective() ? static_cast<std::ptrdiff_t>(offset) : 0;
}

std::size_t NcclCall::bytes_sent() const {
  const std::size_t block = count * size_of(type);
  switch (kind) {
    case Kind::kAllReduce: return 2 * block * (group_size - 1) / group_size;
    case Kind::kReduceScatter:
    case Kind::kAllGather: return block * (group_size - 1);
    case Kind::kSend: return peer == static_cast<int>(group_rank) ? 0 : block;
    default: return kind == Kind::kRecv ? 0 : block;
  }
}

bool NcclCall::overlaps_wrongly() const {
  const auto from = reinterpret_cast<std::uintptr_t>(input);
  const auto to = reinterpret_cast<std::uintptr_t>(output);
  if (std::max(from, to) >= std::min(from + input_size(), to + output_size())) return false;
  if (kind == Kind::kAllGather) return from != to + group_rank * input_size();
  return to != from + (kind == Kind::kReduceScatter ? group_rank * output_size() : 0);
}

bool run_nccl_kernel(SimulatedGpu& gpu, const Queue& queue, const std::vector<NcclCall>& calls,
                     const std::atomic<bool>& is_aborted, const std::atomic<bool>& is_cut_off) {
  for (const NcclCall& call : calls) {
    if (is_aborted || is_cut_off) break;
    std::string data(call.input_size(), '\0');
    if (!data.empty() && gpu.allows(queue, call.input, data.size(), size_of(call.type))) {
      std::memcpy(data.data(), call.input, data.size());
    }
    for (const auto& path : call.outgoing_files) write_atomically(path, header_of(call) + data);
  }

  for (const NcclCall& call : calls) {
    const std::string header = header_of(call);
    std::vector<std::string> received;
    for (const auto& path : call.incoming_files) {
      std::optional<std::string> text;
      while (!is_aborted && (is_cut_off || !(text = read_if_exists(path)))) {
        std::this_thread::sleep_for(std::chrono::microseconds(50));
      }
      if (!text) return true;
      std::filesystem::remove(path);
      if (!text->starts_with(header)) {
        gpu.violate(fmt::format("the ranks' NCCL calls differ in order or arguments: {} against {}",
                                header, text->substr(0, text->find('\n'))));
        return false;
      }
      received.push_back(text->substr(header.size()));
    }
    if (call.output_size() != 0 &&
        gpu.allows(queue, call.output, call.output_size(), size_of(call.type))) {
      std::memcpy(call.output, result_of(call, received).data(), call.output_size());
    }
  }
  return true;
}

}  // namespace roundel::test
