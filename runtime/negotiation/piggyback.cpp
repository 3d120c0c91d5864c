#include "runtime/negotiation/piggyback.hpp"

#include <array>

#include "ops/cpu/reduce.hpp"

namespace roundel {
namespace {

// The most bytes that a member reads from other ballots' piggybacks. Beyond that, a second exchange
// costs less than having every member repeat the whole reduction.
constexpr std::size_t kMostCarried = std::size_t{16} << 10;

void append_inputs(std::string& bytes, const Request& request) {
  for (const Operand& operand : request.operands) {
    bytes.append(static_cast<const char*>(operand.input.data), bytes_of(operand.input));
  }
}

}  // namespace

bool Piggyback::can_carry(const Request& request) const {
  if (request.kind != Kind::kAllreduce || request.op == ReduceOp::kAdasum) return false;
  const bool picks = (request.op == ReduceOp::kMin || request.op == ReduceOp::kMax) &&
                     request.prescale == 1 && request.postscale == 1;
  std::size_t bytes = 0;
  for (const Operand& operand : request.operands) {
    bytes += bytes_of(operand.input) * (is_direct_ ? group_size_ - 1 : 1);
    if (bytes > kMostCarried || operand.device != kHost || !travels_in_memory_order(operand)) {
      return false;
    }
    if (!is_direct_ && !(picks && is_integer(operand.input.dtype))) return false;
  }
  return true;
}

void Piggyback::load(Id id, const Request& request) {
  id_ = id.cache_index != kNotCached && can_carry(request) ? id : Id();
  if (!is_loaded()) return;
  request_ = &request;
  if (is_direct_) return sources_.resize(group_size_);
  total_.clear();
  append_inputs(total_, request);
}

void Piggyback::encode(std::string& bytes) const {
  wire::put_number(bytes, id_.cache_index);
  if (!is_loaded()) return;
  wire::put_number(bytes, id_.ordinal);
  if (!is_direct_) return wire::put_text(bytes, total_);
  wire::put_number(bytes, bytes_of(*request_));
  append_inputs(bytes, *request_);
  wire::put_number(bytes, group_rank_);
}

void Piggyback::merge(wire::Reader& reader) {
  Id theirs{reader.number<CacheIndex>()};
  if (theirs.cache_index == kNotCached) return clear();
  theirs.ordinal = reader.number();
  const auto* data = reinterpret_cast<const std::byte*>(reader.text().data());
  const std::size_t sender = is_direct_ ? reader.number<std::size_t>() : 0;
  if (theirs != id_) return clear();
  if (is_direct_) {
    sources_[sender] = data;
    return;
  }
  auto* total = reinterpret_cast<std::byte*>(total_.data());
  for (const Operand& operand : request_->operands) {
    reduce(operand, std::array<const std::byte*, 2>{total, data}, total);
    total += bytes_of(operand.input);
    data += bytes_of(operand.input);
  }
}

void Piggyback::deliver() {
  const char* total = total_.data();
  for (const Operand& operand : request_->operands) {
    const std::size_t bytes = bytes_of(operand.input);
    if (bytes == 0) continue;
    auto* const output = static_cast<std::byte*>(operand.destination().data);
    if (is_direct_) {
      sources_[group_rank_] = static_cast<const std::byte*>(operand.input.data);
      reduce(operand, sources_, output);
      for (const std::byte*& source : sources_) source += bytes;
    } else {
      std::memcpy(output, total, bytes);
      total += bytes;
    }
  }
}

void Piggyback::reduce(const Operand& operand, std::span<const std::byte* const> sources,
                       std::byte* output) const {
  const Reduction reduction = Reduction::of(operand.input.dtype, request_->op, request_->prescale,
                                            request_->postscale, static_cast<int>(group_size_));
  cpu::reduce(reduction, sources, output, {}, bytes_of(operand.input) / size_of(reduction.input));
}

}  // namespace roundel
