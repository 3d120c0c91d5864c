// Reads the load of the CPUs from /proc, and that of the GPU from NVML.
#pragma once

#include <array>
#include <map>
#include <memory>
#include <string>

#include "common/cpus.hpp"
#include "runtime/base/backoff.hpp"

namespace roundel::trace {

/// A quantity that the sensors measure.
enum class Gauge : std::uint8_t {
  kCpuLoad,    // of this process, in CPUs
  kCpusBusy,   // the share of its CPUs' time that any process used
  kCpuDemand,  // the program's threads that were running or waiting for a CPU
  kGpuBusy,
  kGpuMemory,
  kGpuTemperature,
  kGpuPower,
};

inline constexpr std::array<std::string_view, 7> kGaugeNames{
    "cpu_load", "cpus_busy", "cpu_demand", "gpu_busy", "gpu_memory", "gpu_celsius", "gpu_watts"};

/// One reading of every gauge, or the time-weighted mean of several. A plain value.
struct Readings {
  double seconds = 0;                               // the time that it covers
  std::array<double, kGaugeNames.size()> values{};  // NaN where there is no such sensor

  void merge(const Readings& other);
};

/// Reads the gauges of one rank. One thread at a time.
class Sensors {
 public:
  /// `cpus` are those of the rank. The first reading covers the time from now.
  explicit Sensors(Cpus cpus);
  Sensors(const Sensors&) = delete;
  Sensors& operator=(const Sensors&) = delete;
  ~Sensors();

  /// Adds a GPU's gauges to later readings. Does nothing if NVML is missing, or does not know the
  /// GPU.
  void watch_gpu(const std::string& bus_id);
  Readings read();
  /// The GPU's memory in bytes, as of the last reading, or 0 if it is not known.
  [[nodiscard]] std::uint64_t gpu_capacity() const { return gpu_capacity_; }

 private:
  class Nvml;

  /// The kernel's cumulative counters at one moment. A reading is the difference of two.
  struct Totals {
    Clock::time_point time;
    double own_seconds = 0;
    double busy_ticks = 0;
    double all_ticks = 0;
    std::map<std::string, double> runnable_seconds{};  // by thread
  };

  [[nodiscard]] Totals totals() const;

  Cpus cpus_;
  Totals last_;
  std::unique_ptr<Nvml> nvml_;
  std::uint64_t gpu_capacity_ = 0;
};

}  // namespace roundel::trace
