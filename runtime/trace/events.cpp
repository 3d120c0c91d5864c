#include "runtime/trace/events.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <nlohmann/json.hpp>
#include <utility>

namespace roundel::trace {
namespace {

constexpr std::size_t kMostLabelBytes = 1000;

std::string labels_of(const std::vector<Operand>& operands) {
  std::string labels;
  for (const Operand& operand : operands) {
    if (labels.size() > kMostLabelBytes) return labels + ", ...";
    labels.append(labels.empty() ? "" : ", ").append(operand.label);
  }
  return labels;
}

std::string arguments_of(const Operation& operation, std::string_view path) {
  const std::vector<Operand>& operands = operation.request.operands;
  std::string text = fmt::format(R"("bytes":{},"path":{})", bytes_of(operation.request),
                                 json_string(operation.stream_sync ? "the GPU's stream" : path));
  if (operands.size() == 1) {
    const TensorView& input = operands[0].input;
    text += fmt::format(
        R"(,"dtype":"{}","shape":"[{}]")", info(input.dtype).name,
        fmt::join(allocates_result(operation.request) ? operation.result.shape : input.shape,
                  ", "));
  }
  if (is_point_to_point(operation.kind)) {
    text += fmt::format(R"(,"peer":{},"tag":{})",
                        operation.kind == Kind::kSend ? operands[0].peer : operation.source,
                        operation.request.tag);
  }
  if (!operands.empty() && !operands[0].label.empty()) {
    text += R"(,"tensors":)" + json_string(labels_of(operands));
  }
  return text;
}

}  // namespace

std::string json_string(std::string_view text) {
  return nlohmann::json(text).dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

std::string span_name(Kind kind) {
  std::string name(name_of(kind));
  for (char& character : name)
    character = character == ' ' ? '_' : static_cast<char>(std::toupper(character));
  return name;
}

void TimelineEvent::encode(std::string& bytes) const {
  wire::put_raw(bytes, type);
  wire::put_number(bytes, id);
  wire::put_raw(bytes, time);
  wire::put_number(bytes, static_cast<std::uint64_t>(begun));
  wire::put_raw(bytes, kind);
  wire::put_text(bytes, text);
}

std::vector<TimelineEvent> TimelineEvent::decode_all(std::string_view bytes) {
  std::vector<TimelineEvent> events;
  for (wire::Reader reader(bytes); !reader.is_at_end();) {
    events.push_back({reader.raw<Type>(), reader.number(), reader.raw<Nanoseconds>(),
                      reader.number<Nanoseconds>(), reader.raw<Kind>(),
                      std::string(reader.text())});
  }
  return events;
}

void EventBuffer::submitted(Operation& operation) {
  if (size_ > kMostBytes) {
    has_overflowed_ = true;
    return;
  }
  operation.trace_id = ++operations_;
  add({TimelineEvent::Type::kSubmitted, operation.trace_id, since_boot(), 0, operation.kind,
       operation.request.name});
}

void EventBuffer::ready(const Operation& operation) {
  const bool is_adasum = reduces(operation.kind) && operation.request.op == ReduceOp::kAdasum;
  add({TimelineEvent::Type::kReady, operation.trace_id, since_boot(), 0, operation.kind,
       is_adasum ? "ADASUM" : span_name(operation.kind)});
}

void EventBuffer::done(const Operation& operation, std::string_view path, std::string_view error) {
  add({TimelineEvent::Type::kDone, operation.trace_id, since_boot(), 0, operation.kind,
       error.empty() ? arguments_of(operation, path) : R"("error":)" + json_string(error)});
}

void EventBuffer::round_ended(std::uint64_t round, Nanoseconds begun) {
  if (size_ <= kMostBytes) add({TimelineEvent::Type::kRoundEnded, round, since_boot(), begun});
}

std::string EventBuffer::take() {
  const std::lock_guard lock(mutex_);
  size_ = 0;
  return std::exchange(bytes_, {});
}

void EventBuffer::add(const TimelineEvent& event) {
  const std::lock_guard lock(mutex_);
  event.encode(bytes_);
  size_ = bytes_.size();
}

}  // namespace roundel::trace
