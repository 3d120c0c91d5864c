// One rank's part of the report's JSON file. docs/report.md has the format.
#pragma once

#include "runtime/submission/gpu_binding.hpp"
#include "runtime/trace/sensors.hpp"
#include "runtime/trace/step_meter.hpp"

namespace roundel::trace {

/// Samples a rank's sensors, and formats their readings and its step times as JSON. One thread at a
/// time.
class RankRecord {
 public:
  /// Construct it on the program's thread, since it takes that thread's CPU affinity as the rank's.
  RankRecord(int rank, StepMeter& meter, GpuBinding& binding);

  /// Reads the sensors, once the warm-up is over.
  void sample();
  [[nodiscard]] std::string json();

 private:
  int rank_;
  StepMeter* meter_;
  GpuBinding* binding_;
  Cpus cpus_ = own_cpus();
  std::optional<Sensors> sensors_;
  std::optional<gpu::DeviceInfo> gpu_;
  Series<Readings> readings_;
};

}  // namespace roundel::trace
