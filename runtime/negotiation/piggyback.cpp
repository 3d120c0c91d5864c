#include "runtime/negotiation/piggyback.hpp"

#include <array>

#include "ops/cpu/reduce.hpp"
#include "ops/net/pairwise_reduction.hpp"

namespace roundel {
namespace {

// Beyond these, a second exchange costs less than having every member repeat the whole reduction.
constexpr std::size_t kMostReadInHost = std::size_t{16} << 10;  // from all other ballots together
constexpr std::size_t kMostBetweenHosts = std::size_t{32} << 10;
constexpr std::array<std::byte, kMostBetweenHosts> kZeros{};

/// Lengthens `bytes`, and returns the new part.
std::byte* extend(std::string& bytes, std::size_t size) {
  bytes.resize(bytes.size() + size);
  return reinterpret_cast<std::byte*>(bytes.data() + bytes.size() - size);
}

}  // namespace

bool Piggyback::can_carry(const Request& request) const {
  if (!is_elementwise(request.kind) || request.op == ReduceOp::kAdasum) return false;
  const std::size_t most = place_.hosts == 1 ? kMostReadInHost : kMostBetweenHosts;
  std::size_t bytes = 0;
  for (const Operand& operand : request.operands) {
    bytes += bytes_of(operand.input) * (place_.hosts == 1 ? place_.ranks - 1 : 1);
    if (bytes > most || operand.device != kHost || !travels_in_memory_order(operand)) {
      return false;
    }
  }
  return true;
}

void Piggyback::load(Id id, const Request& request) {
  id_ = id.cache_index != kNotCached && can_carry(request) ? id : Id();
  if (!is_loaded()) return;
  request_ = &request;
  coverage_ = {0, place_.local_index};
  missing_terms_ = place_.local_size - 1;
  if (missing_terms_ == 0) begin_partial_total();
}

void Piggyback::encode(std::string& bytes) const {
  wire::put_number(bytes, id_.cache_index);
  if (!is_loaded()) return;
  wire::put_number(bytes, id_.ordinal);
  wire::put_number(bytes, coverage_.hosts);
  wire::put_number(bytes, coverage_.first);
  if (coverage_.hosts != 0) return wire::put_text(bytes, total_);
  wire::put_number(bytes, bytes_of(*request_));
  append_terms(bytes);
}

void Piggyback::merge(wire::Reader& reader) {
  Id id{reader.number<CacheIndex>()};
  if (id.cache_index == kNotCached) return clear();
  id.ordinal = reader.number();
  const Coverage theirs{reader.number<std::size_t>(), reader.number<std::size_t>()};
  const std::string_view text = reader.text();
  const auto* data = reinterpret_cast<const std::byte*>(text.data());
  if (id != id_) return clear();
  if (theirs.hosts == 0) {
    terms_[theirs.first] = data;
    if (--missing_terms_ == 0) begin_partial_total();
  } else if (theirs.hosts == place_.hosts) {
    total_ = text;
  } else {
    join(theirs, data);
  }
}

void Piggyback::deliver() {
  const bool is_root = request_->kind == Kind::kBroadcast && request_->root == rank_;
  const char* total = total_.data();
  for (const Operand& operand : request_->operands) {
    const std::size_t bytes = bytes_of(operand.input);
    void* const output = operand.destination().data;
    if (bytes == 0) continue;
    if (is_root) {
      if (output != operand.input.data) std::memcpy(output, operand.input.data, bytes);
    } else if (place_.hosts == 1) {
      reduce_terms(operand, reduction_of(operand), output);
    } else {
      std::memcpy(output, total, bytes);
      total += bytes;
    }
  }
}

const std::byte* Piggyback::term_of(const Operand& operand) const {
  if (request_->kind == Kind::kBroadcast && request_->root != rank_) return kZeros.data();
  return static_cast<const std::byte*>(operand.input.data);
}

void Piggyback::append_terms(std::string& bytes) const {
  for (const Operand& operand : request_->operands) {
    bytes.append(reinterpret_cast<const char*>(term_of(operand)), bytes_of(operand.input));
  }
}

Reduction Piggyback::reduction_of(const Operand& operand) const {
  if (request_->kind == Kind::kBroadcast) return {DType::kUInt8, DType::kUInt8, Combine::kMax};
  return Reduction::of(operand.input.dtype, request_->op, request_->prescale, request_->postscale,
                       static_cast<int>(place_.ranks));
}

void Piggyback::reduce_terms(const Operand& operand, const Reduction& reduction, void* output) {
  const std::size_t bytes = bytes_of(operand.input);
  if (bytes == 0) return;
  terms_[place_.local_index] = term_of(operand);
  cpu::reduce(reduction, terms_, static_cast<std::byte*>(output), {},
              bytes / size_of(reduction.input));
  for (const std::byte*& term : terms_) term += bytes;
}

void Piggyback::begin_partial_total() {
  if (place_.hosts == 1 || place_.local_index != 0) return;
  coverage_ = {1, place_.host};
  total_.clear();
  if (place_.largest_host == 1) return append_terms(total_);
  for (const Operand& operand : request_->operands) {
    const Reduction stage = reduction_of(operand).first_stage(place_.largest_host);
    const std::size_t count = bytes_of(operand.input) / size_of(stage.input);
    reduce_terms(operand, stage, extend(total_, count * size_of(stage.output)));
  }
}

void Piggyback::join(Coverage theirs, const std::byte* data) {
  using Partial = net::PairwiseReduction::Partial;
  Partial first{reinterpret_cast<const std::byte*>(total_.data()), coverage_.hosts};
  Partial second{data, theirs.hosts};
  if (theirs.first < coverage_.first) std::swap(first, second);
  coverage_ = {coverage_.hosts + theirs.hosts, std::min(coverage_.first, theirs.first)};
  next_total_.clear();
  for (const Operand& operand : request_->operands) {
    const Reduction whole = reduction_of(operand);
    const net::PairwiseReduction tree(
        place_.largest_host == 1 ? whole : whole.last_stage(place_.largest_host), place_.hosts);
    const std::size_t count = bytes_of(operand.input) / size_of(whole.input);
    tree.combine(first, second, extend(next_total_, count * tree.element_size(coverage_.hosts)),
                 count);
    first.data += count * tree.element_size(first.terms);
    second.data += count * tree.element_size(second.terms);
  }
  total_.swap(next_total_);
}

}  // namespace roundel
