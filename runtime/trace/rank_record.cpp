#include "runtime/trace/rank_record.hpp"

#include <nlohmann/json.hpp>

#include "common/environment.hpp"

namespace roundel::trace {
namespace {

using Json = nlohmann::json;

/// Transposes a series into a JSON object that has one list for each name. NaN becomes null.
template <typename Row, typename Values, std::size_t Count>
Json columns(const Series<Row>& series, Values Row::*values,
             const std::array<std::string_view, Count>& names) {
  Json table;
  for (std::size_t index = 0; index < Count; ++index) {
    Json& column = table[std::string(names[index])] = Json::array();
    for (const Row& row : series.rows()) column.push_back((row.*values)[index]);
  }
  return table;
}

template <typename Row, typename Value>
Json column(const Series<Row>& series, Value Row::*value) {
  Json list = Json::array();
  for (const Row& row : series.rows()) list.push_back(row.*value);
  return list;
}

}  // namespace

RankRecord::RankRecord(int rank, StepMeter& meter, GpuBinding& binding)
    : rank_(rank), meter_(&meter), binding_(&binding) {}

void RankRecord::sample() {
  if (!meter_->is_warm()) return;
  if (sensors_) readings_.add(sensors_->read());
  Sensors& sensors = sensors_ ? *sensors_ : sensors_.emplace(cpus_);
  if (gpu_) return;
  const int timed = meter_->record().gpu;
  const int ordinal = timed == kHost ? binding_->last_choice() : timed;
  if (ordinal == kHost) return;
  gpu::DeviceInfo& gpu = gpu_.emplace();
  if (binding_->api().describe_device(ordinal, gpu) == gpu::Status::kSuccess) {
    sensors.watch_gpu(gpu.bus_id);
  }
}

std::string RankRecord::json() {
  const StepRecord record = meter_->record();
  const Series<Steps>& steps = record.steps;
  Json readings = columns(readings_, &Readings::values, kGaugeNames);
  readings["seconds"] = column(readings_, &Readings::seconds);
  Json after_last_step;
  for (std::size_t index = 0; index < kPhaseNames.size(); ++index) {
    after_last_step[std::string(kPhaseNames[index])] = record.after_last_step[index];
  }
  const Json whole{
      {"rank", rank_},
      {"host", own_host_name()},
      {"cpus", cpus_},
      {"cpu_quota", cpu_quota().value_or(0)},
      {"gpu", gpu_ ? gpu_->name : ""},
      {"gpu_capacity", sensors_ ? sensors_->gpu_capacity() : 0},
      {"is_timed_on_gpu", record.gpu != kHost},
      {"sees_model", record.sees_model},
      {"parameters", record.parameters},
      {"warm_up_seconds", record.warm_up_seconds},
      {"rows",
       {{"width", steps.width()},
        {"steps", column(steps, &Steps::count)},
        {"samples", column(steps, &Steps::samples)},
        {"bytes", column(steps, &Steps::bytes)},
        {"seconds", columns(steps, &Steps::seconds, kPhaseNames)},
        {"lot", column(steps, &Steps::lot)},
        {"drawn", columns(steps, &Steps::drawn, kPhaseNames)}}},
      {"after_last_step", after_last_step},
      {"readings", readings},
  };
  return whole.dump(-1, ' ', false, Json::error_handler_t::replace);
}

}  // namespace roundel::trace
