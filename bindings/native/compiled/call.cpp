#include "bindings/native/compiled/call.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cstring>
#include <nlohmann/json.hpp>

#include "bindings/native/threads.hpp"

namespace roundel::compiled {
namespace {

constexpr int kGracePeriodsBeforeBlocked = 5;

Kind kind_named(const std::string& name) {
  for (const Kind kind : {Kind::kAllreduce, Kind::kBroadcast, Kind::kAllgather, Kind::kAlltoall,
                          Kind::kReducescatter}) {
    if (name_of(kind) == name) return kind;
  }
  throw UsageError(fmt::format("'{}' is not the name of a collective", name));
}

}  // namespace

Call Call::parse(std::string_view json) {
  try {
    const auto fields = nlohmann::json::parse(json);
    Call call;
    Request& request = call.request;
    request.kind = kind_named(fields.at("kind"));
    fields.at("name").get_to(request.name);
    fields.at("set_id").get_to(request.process_set);
    fields.at("ranks").get_to(request.expected_ranks);
    fields.at("op").get_to(request.op);
    fields.at("prescale").get_to(request.prescale);
    fields.at("postscale").get_to(request.postscale);
    fields.at("root").get_to(request.root);
    fields.at("is_compressed").get_to(request.allows_half_sums);
    fields.at("labels_may_differ").get_to(request.labels_may_differ);
    fields.at("is_scoped").get_to(call.is_scoped);
    for (const auto& label : fields.at("labels")) {
      label.get_to(request.operands.emplace_back().label);
    }
    return call;
  } catch (const nlohmann::json::exception& error) {
    throw UsageError(
        fmt::format("this version of Roundel cannot read the graph's collective ({}); trace or "
                    "export the graph again with the version that is installed",
                    error.what()));
  }
}

WaitOptions executor_wait_options(const Runtime& runtime) {
  WaitOptions options;
  options.locate = python::try_to_locate_caller;
  options.blocks_after =
      kGracePeriodsBeforeBlocked * std::chrono::seconds(runtime.settings().deadlock_seconds);
  return options;
}

int checked_gpu(GpuBinding& binding) {
  const int own = binding.choose();
  if (own == kHost)
    throw CollectiveError(
        "the arrays are on a GPU, but no GPU is visible to Roundel; check CUDA_VISIBLE_DEVICES, "
        "and run `roundel doctor`");
  if (const int current = binding.current().value_or(own); current != own) {
    throw UsageError(
        fmt::format("the arrays are on GPU {}, but this rank's is GPU {}; call init() before you "
                    "create any array",
                    current, own));
  }
  return own;
}

Status status_of(const Operation& operation) {
  const std::string& error = operation.completion.error();
  if (error.empty()) return {};
  return {operation.is_refused ? Code::kFailedPrecondition : Code::kUnknown, error};
}

Status status_of(const std::exception& error) {
  const bool is_misuse = dynamic_cast<const UsageError*>(&error) != nullptr;
  return {is_misuse ? Code::kInvalidArgument : Code::kUnknown, error.what()};
}

TensorView row_major_view(void* data, int code, const DTypeCodes& codes,
                          std::vector<std::int64_t> shape) {
  const auto* match = std::find(codes.begin(), codes.end(), code);
  if (match == codes.end())
    throw UsageError(
        fmt::format("Roundel does not support the tensor's dtype (number {} in the framework); "
                    "cast it to a bool, integer, floating-point or complex type",
                    code));
  std::vector<std::int64_t> strides = row_major_strides(shape);
  return {data, static_cast<DType>(match - codes.begin()), std::move(shape), std::move(strides)};
}

void copy_result(const OperationResult& result, void* destination) {
  if (result.size != 0) std::memcpy(destination, result.data.get(), result.size);
}

}  // namespace roundel::compiled
