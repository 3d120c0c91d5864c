#include "runtime/negotiation/signature.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <functional>

namespace roundel {
namespace {

// Flags. The first two share a number with the ReduceOp, and the third with a tensor's DType.
constexpr std::uint64_t kScaled = 0x80;
constexpr std::uint64_t kHalfSums = 0x40;
constexpr std::uint64_t kOnGpu = 0x40;

/// Where the result of an allgather, alltoall or reducescatter goes.
enum class Form : std::uint8_t { kAllocated, kOutputs, kOutputsByPeer };

constexpr std::array<std::string_view, 3> kFormNames{"no output", "one tensor for all ranks",
                                                     "a tensor or a split for each rank"};

Form form_of(const Request& request) {
  if (!request.has_outputs) return Form::kAllocated;
  return has_peers(request) ? Form::kOutputsByPeer : Form::kOutputs;
}

bool rows_may_differ(Kind kind, Form form) {
  if (kind == Kind::kAlltoall) return form != Form::kOutputs;
  return kind == Kind::kAllgather && form == Form::kAllocated;
}

/// A signature in words, without the memory layouts.
struct Description {
  struct Tensor {
    std::string text;
    bool is_on_gpu = false;
  };

  std::string arguments;
  std::string misfit;
  bool is_captured = false;
  Form form = Form::kAllocated;
  std::vector<Tensor> tensors;
};

Operand read_operand(wire::Reader& reader, Kind kind, Form form) {
  Operand operand;
  if (form == Form::kOutputsByPeer) operand.peer = reader.number<int>();
  operand.label = reader.text();
  const auto type = reader.number();
  operand.device = (type & kOnGpu) != 0 ? 0 : kHost;
  TensorView& tensor = operand.input;
  tensor.dtype = static_cast<DType>(type & ~kOnGpu);
  tensor.shape.resize(reader.number());
  for (std::size_t dim = rows_may_differ(kind, form) ? 1 : 0; dim < tensor.shape.size(); ++dim) {
    tensor.shape[dim] = reader.number<std::int64_t>();
  }
  tensor.strides = row_major_strides(tensor.shape);
  return operand;
}

Description::Tensor describe_tensor(const Operand& operand, Kind kind, Form form) {
  std::string extents = fmt::format("{}", fmt::join(operand.input.shape, ", "));
  if (rows_may_differ(kind, form)) extents.front() = '*';
  const std::string peer = operand.peer == kNoPeer ? "" : fmt::format(" for rank {}", operand.peer);
  return {
      fmt::format("{}{}[{}]{}", operand.label.empty() ? "" : fmt::format("'{}' ", operand.label),
                  info(operand.input.dtype).name, extents, peer),
      operand.device != kHost};
}

Description describe_signature(std::string_view signature) {
  const Request request = request_of(signature);
  Description result;
  result.misfit = request.misfit;
  result.is_captured = request.is_captured;
  result.form = form_of(request);
  if (reduces(request.kind)) {
    result.arguments = fmt::format("op={}", name_of(request.op));
    if (request.prescale != 1.0 || request.postscale != 1.0) {
      result.arguments += fmt::format(", prescale_factor={}, postscale_factor={}", request.prescale,
                                      request.postscale);
    }
    if (request.allows_half_sums) result.arguments += ", with compression";
  } else if (request.kind == Kind::kBroadcast) {
    result.arguments = fmt::format("root_rank={}", request.root);
  } else if (request.kind == Kind::kChangeSets) {
    result.arguments = request.change;
  }
  for (const Operand& operand : request.operands) {
    result.tensors.push_back(describe_tensor(operand, request.kind, result.form));
  }
  return result;
}

}  // namespace

std::string signature_of(const Request& request) {
  std::string bytes;
  wire::put_number(bytes, static_cast<std::uint64_t>(request.kind));
  if (reduces(request.kind)) {
    const bool scaled = request.prescale != 1.0 || request.postscale != 1.0;
    wire::put_number(bytes, static_cast<std::uint64_t>(request.op) | (scaled ? kScaled : 0) |
                                (request.allows_half_sums ? kHalfSums : 0));
    if (scaled) {
      wire::put_raw(bytes, request.prescale);
      wire::put_raw(bytes, request.postscale);
    }
  } else if (request.kind == Kind::kBroadcast) {
    wire::put_number(bytes, static_cast<std::uint64_t>(request.root));
  } else if (request.kind == Kind::kChangeSets) {
    wire::put_text(bytes, request.change);
  }
  const Form form = form_of(request);
  if (has_result(request.kind)) wire::put_number(bytes, static_cast<std::uint64_t>(form));
  if (request.has_outputs) wire::put_text(bytes, request.misfit);

  const bool is_ragged = rows_may_differ(request.kind, form);
  const bool by_peer = form == Form::kOutputsByPeer;
  // A block by peer counts as flat too, since the ranks may shape it in different ways.
  const bool is_flat = by_peer || request.shapes_may_differ;
  wire::put_number(bytes, request.operands.size() << 1 | (request.is_captured ? 1 : 0));
  for (const Operand& operand : request.operands) {
    const std::vector<std::int64_t>& shape = operand.input.shape;
    if (by_peer) wire::put_number(bytes, static_cast<std::uint64_t>(operand.peer));
    wire::put_text(bytes, request.labels_may_differ ? std::string_view() : operand.label);
    wire::put_number(bytes, static_cast<std::uint64_t>(operand.input.dtype) |
                                (operand.device == kHost ? 0 : kOnGpu));
    const std::array flat{static_cast<std::int64_t>(count_of(shape))};
    const std::span<const std::int64_t> extents =
        is_flat ? std::span<const std::int64_t>(flat) : shape;
    wire::put_number(bytes, extents.size());
    for (const std::int64_t extent : extents.subspan(is_ragged ? 1 : 0)) {
      wire::put_number(bytes, static_cast<std::uint64_t>(extent));
    }
  }

  if (!keeps_shapes(request)) return bytes;
  // The layouts come last, where request_of() does not read.
  for (std::size_t index = 0; index < request.operands.size(); ++index) {
    const Operand& operand = request.operands[index];
    if (is_row_major(operand.input) || !travels_in_memory_order(operand)) continue;
    wire::put_number(bytes, index);
    for (std::size_t dim = 0; dim < operand.input.shape.size(); ++dim) {
      if (operand.input.shape[dim] == 1) continue;
      if (is_flat) wire::put_number(bytes, static_cast<std::uint64_t>(operand.input.shape[dim]));
      wire::put_number(bytes, static_cast<std::uint64_t>(operand.input.strides[dim]));
    }
  }
  return bytes;
}

Request request_of(std::string_view signature) {
  wire::Reader reader(signature);
  Request request;
  request.kind = reader.number<Kind>();
  if (reduces(request.kind)) {
    const auto op = reader.number();
    request.op = static_cast<ReduceOp>(op & ~(kScaled | kHalfSums));
    request.allows_half_sums = (op & kHalfSums) != 0;
    if ((op & kScaled) != 0) {
      request.prescale = reader.raw<double>();
      request.postscale = reader.raw<double>();
    }
  } else if (request.kind == Kind::kBroadcast) {
    request.root = reader.number<int>();
  } else if (request.kind == Kind::kChangeSets) {
    request.change = reader.text();
  }
  const Form form = has_result(request.kind) ? reader.number<Form>() : Form::kAllocated;
  request.has_outputs = form != Form::kAllocated;
  if (request.has_outputs) request.misfit = reader.text();
  const std::uint64_t count_and_flag = reader.number();
  request.is_captured = (count_and_flag & 1) != 0;
  request.operands.resize(count_and_flag >> 1);
  for (Operand& operand : request.operands) operand = read_operand(reader, request.kind, form);
  return request;
}

std::optional<std::string> explain_disagreement(const RanksByValue& signatures,
                                                const Request& own) {
  std::vector<std::pair<Description, RankSet>> sent;
  std::size_t most_tensors = 0;
  for (const auto& [signature, ranks] : signatures) {
    sent.emplace_back(describe_signature(signature), ranks);
    most_tensors = std::max(most_tensors, sent.back().first.tensors.size());
  }
  const auto compare = [&](const std::function<std::string(const Description&)>& aspect) {
    RanksByValue values;
    for (const auto& [description, ranks] : sent) values[aspect(description)].merge(ranks);
    return values.size() > 1 ? std::optional(describe(values, "sent", "sent")) : std::nullopt;
  };

  if (auto difference =
          compare([](const Description& description) { return description.arguments; })) {
    return "the arguments: " + *difference;
  }
  if (auto difference = compare([](const Description& description) {
        return std::string(description.is_captured ? "it inside a capture"
                                                   : "it outside a capture");
      })) {
    return "whether it is part of a CUDA graph: " + *difference;
  }
  for (const auto& [description, ranks] : sent) {
    if (description.misfit.empty()) continue;
    return fmt::format("the outputs: on {} {}", ranks.describe(), description.misfit);
  }
  // A rank may have an output only because its tensor is on a GPU. So a difference in device is
  // reported first, as the likelier cause.
  const auto forms = compare([](const Description& description) {
    return std::string(kFormNames[static_cast<std::size_t>(description.form)]);
  });
  for (std::size_t index = 0; index < most_tensors; ++index) {
    const auto which = [&] {
      std::string words = most_tensors == 1
                              ? "the tensor"
                              : fmt::format("tensor {} of {}", index + 1, most_tensors);
      if (own.labels_may_differ && index < own.operands.size()) {
        words += fmt::format(", '{}'", own.operands[index].label);
      }
      return words;
    };
    const auto text = [index](const Description& description) {
      return index < description.tensors.size() ? description.tensors[index].text
                                                : "no such tensor";
    };
    if (const auto difference = compare(text)) {
      if (forms) break;
      return fmt::format("{}: {}", which(), *difference);
    }
    const auto location = [&](const Description& description) {
      return text(description) +
             (description.tensors[index].is_on_gpu ? " on a GPU" : " on the CPU");
    };
    if (const auto difference = compare(location)) {
      return fmt::format("where {} is: {}. Move it with .to(hvd.device()) on every rank", which(),
                         *difference);
    }
  }
  return forms ? std::optional("the form of the call: " + *forms) : std::nullopt;
}

}  // namespace roundel
