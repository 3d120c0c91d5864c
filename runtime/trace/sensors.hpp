// What the processors and the GPU are doing, from /proc and from NVML.
#pragma once

#include <array>
#include <map>
#include <memory>
#include <string>

#include "common/cpus.hpp"
#include "runtime/base/backoff.hpp"

namespace roundel::trace {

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

/// One reading, or the mean of several. A plain value.
struct Readings {
  double seconds = 0;                               // that it covers
  std::array<double, kGaugeNames.size()> values{};  // NaN where there is no such sensor

  void merge(const Readings& other);
};

/// One thread at a time.
class Sensors {
 public:
  /// `cpus` are those of the rank. The first reading covers the time from now.
  explicit Sensors(Cpus cpus);
  Sensors(const Sensors&) = delete;
  Sensors& operator=(const Sensors&) = delete;
  ~Sensors();

  /// Does nothing where there is no NVML, or it does not know that GPU.
  void watch_gpu(const std::string& bus_id);
  Readings read();
  /// In bytes, as of the last reading. 0 if it is not known.
  [[nodiscard]] std::uint64_t gpu_capacity() const { return gpu_capacity_; }

 private:
  class Nvml;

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
