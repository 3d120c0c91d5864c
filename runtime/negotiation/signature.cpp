#include "runtime/negotiation/signature.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <functional>

namespace roundel {
namespace {

constexpr std::uint64_t kScaled = 0x80;
constexpr std::uint64_t kOnGpu = 0x40;

bool rows_may_differ(Kind kind) { return kind == Kind::kAllgather || kind == Kind::kAlltoall; }

/// A signature in words, less the memory layouts.
struct Description {
  struct Tensor {
    std::string text;
    bool is_on_gpu = false;
  };

  std::string arguments;
  std::vector<Tensor> tensors;
};

Description::Tensor describe_tensor(wire::Reader& reader, Kind kind) {
  const std::string_view label = reader.text();
  const auto type = reader.number();
  const std::string_view dtype = info(static_cast<DType>(type & ~kOnGpu)).name;
  std::vector<std::string> extents(reader.number());
  for (std::size_t dim = 0; dim < extents.size(); ++dim) {
    extents[dim] = dim == 0 && rows_may_differ(kind) ? "*" : std::to_string(reader.number());
  }
  return {fmt::format("{}{}[{}]", label.empty() ? "" : fmt::format("'{}' ", label), dtype,
                      fmt::join(extents, ", ")),
          (type & kOnGpu) != 0};
}

Description describe_signature(std::string_view signature) {
  wire::Reader reader(signature);
  Description result;
  const auto kind = reader.number<Kind>();
  if (reduces(kind)) {
    const auto op = reader.number();
    result.arguments = fmt::format("op={}", name_of(static_cast<ReduceOp>(op & ~kScaled)));
    if ((op & kScaled) != 0) {
      const auto prescale = reader.raw<double>();
      result.arguments +=
          fmt::format(", prescale_factor={}, postscale_factor={}", prescale, reader.raw<double>());
    }
  } else if (kind == Kind::kBroadcast) {
    result.arguments = fmt::format("root_rank={}", reader.number());
  } else if (kind == Kind::kChangeSets) {
    result.arguments = reader.text();
  }
  result.tensors.resize(reader.number());
  for (auto& tensor : result.tensors) tensor = describe_tensor(reader, kind);
  return result;
}

}  // namespace

std::string signature_of(const Request& request) {
  std::string bytes;
  wire::put_number(bytes, static_cast<std::uint64_t>(request.kind));
  if (reduces(request.kind)) {
    const bool scaled = request.prescale != 1.0 || request.postscale != 1.0;
    wire::put_number(bytes, static_cast<std::uint64_t>(request.op) | (scaled ? kScaled : 0));
    if (scaled) {
      wire::put_raw(bytes, request.prescale);
      wire::put_raw(bytes, request.postscale);
    }
  } else if (request.kind == Kind::kBroadcast) {
    wire::put_number(bytes, static_cast<std::uint64_t>(request.root));
  } else if (request.kind == Kind::kChangeSets) {
    wire::put_text(bytes, request.change);
  }

  wire::put_number(bytes, request.operands.size());
  for (const Operand& operand : request.operands) {
    const std::vector<std::int64_t>& shape = operand.input.shape;
    wire::put_text(bytes, operand.label);
    wire::put_number(bytes, static_cast<std::uint64_t>(operand.input.dtype) |
                                (operand.device == kHost ? 0 : kOnGpu));
    wire::put_number(bytes, shape.size());
    for (std::size_t dim = rows_may_differ(request.kind) ? 1 : 0; dim < shape.size(); ++dim) {
      wire::put_number(bytes, static_cast<std::uint64_t>(shape[dim]));
    }
  }

  // The layouts come last, where describe_signature() does not read.
  for (std::size_t index = 0; index < request.operands.size(); ++index) {
    const Operand& operand = request.operands[index];
    if (is_row_major(operand.input) || !travels_in_memory_order(operand)) continue;
    wire::put_number(bytes, index);
    for (std::size_t dim = 0; dim < operand.input.shape.size(); ++dim) {
      if (operand.input.shape[dim] == 1) continue;
      wire::put_number(bytes, static_cast<std::uint64_t>(operand.input.strides[dim]));
    }
  }
  return bytes;
}

std::optional<std::string> explain_disagreement(const Variants& signatures) {
  std::vector<std::pair<Description, RankSet>> sent;
  std::size_t most_tensors = 0;
  for (const auto& [signature, ranks] : signatures) {
    sent.emplace_back(describe_signature(signature), ranks);
    most_tensors = std::max(most_tensors, sent.back().first.tensors.size());
  }
  const auto compare = [&](const std::function<std::string(const Description&)>& aspect) {
    Variants variants;
    for (const auto& [description, ranks] : sent) variants[aspect(description)].merge(ranks);
    return variants.size() > 1 ? std::optional(describe(variants, "sent", "sent")) : std::nullopt;
  };

  if (auto difference = compare([](const Description& one) { return one.arguments; })) {
    return "the arguments: " + *difference;
  }
  for (std::size_t index = 0; index < most_tensors; ++index) {
    const auto which = [&] {
      return most_tensors == 1 ? "the tensor"
                               : fmt::format("tensor {} of {}", index + 1, most_tensors);
    };
    const auto text = [index](const Description& one) {
      return index < one.tensors.size() ? one.tensors[index].text : "no such tensor";
    };
    if (const auto difference = compare(text)) return fmt::format("{}: {}", which(), *difference);
    const auto place = [&](const Description& one) {
      return text(one) + (one.tensors[index].is_on_gpu ? " on a GPU" : " on the CPU");
    };
    if (const auto difference = compare(place)) {
      return fmt::format("where {} is: {}. Move it with .to(hvd.device()) on every rank", which(),
                         *difference);
    }
  }
  return std::nullopt;
}

}  // namespace roundel
