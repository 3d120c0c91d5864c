#include "runtime/trace/sensors.hpp"

#include <dlfcn.h>

#include <cmath>
#include <ctime>
#include <fstream>
#include <utility>

#include "common/text.hpp"

namespace roundel::trace {

/// NVIDIA's management library, loaded with dlopen. It comes with the driver, and the toolkit may
/// lack its header. Its functions return 0 on success.
class Sensors::Nvml {
 public:
  explicit Nvml(const std::string& bus_id) : is_started_(call("nvmlInit_v2")) {
    // The GPU is found by bus id, because NVML's ordinals need not be CUDA's.
    if (is_started_ && !call("nvmlDeviceGetHandleByPciBusId_v2", bus_id.c_str(), &device_)) {
      device_ = nullptr;
    }
  }
  Nvml(const Nvml&) = delete;
  Nvml& operator=(const Nvml&) = delete;
  ~Nvml() {
    if (is_started_) call("nvmlShutdown");
  }

  /// Passes each gauge to `set`, and returns the size of the GPU's memory. A GPU may lack any
  /// gauge: under MIG, for one, it has no utilisation.
  template <typename Set>
  [[nodiscard]] std::uint64_t read(Set set) const {
    if (device_ == nullptr) return 0;
    std::array<unsigned, 2> percent{};      // of the time with a kernel, and with memory in use
    std::array<std::uint64_t, 3> memory{};  // total, free and used
    unsigned value = 0;
    if (call("nvmlDeviceGetUtilizationRates", device_, percent.data()))
      set(Gauge::kGpuBusy, percent[0] / 100.0);
    if (call("nvmlDeviceGetMemoryInfo", device_, memory.data()))
      set(Gauge::kGpuMemory, static_cast<double>(memory[2]));
    if (call("nvmlDeviceGetTemperature", device_, 0, &value)) set(Gauge::kGpuTemperature, value);
    if (call("nvmlDeviceGetPowerUsage", device_, &value)) set(Gauge::kGpuPower, value / 1000.0);
    return memory[0];
  }

 private:
  template <typename... Arguments>
  bool call(const char* name, Arguments... arguments) const {  // NOLINT(modernize-use-nodiscard)
    void* const function = library_ == nullptr ? nullptr : dlsym(library_, name);
    return function != nullptr &&
           reinterpret_cast<int (*)(Arguments...)>(function)(arguments...) == 0;
  }

  void* library_ = dlopen("libnvidia-ml.so.1", RTLD_NOW | RTLD_LOCAL);  // never closed
  void* device_ = nullptr;
  bool is_started_;
};

void Readings::merge(const Readings& other) {
  for (std::size_t index = 0; index < values.size(); ++index) {
    const double theirs = other.values[index];
    if (std::isnan(theirs)) continue;
    values[index] =
        std::isnan(values[index])
            ? theirs
            : std::lerp(values[index], theirs, other.seconds / (seconds + other.seconds));
  }
  seconds += other.seconds;
}

Sensors::Sensors(Cpus cpus) : cpus_(std::move(cpus)), last_(totals()) {}

Sensors::~Sensors() = default;

void Sensors::watch_gpu(const std::string& bus_id) { nvml_ = std::make_unique<Nvml>(bus_id); }

Readings Sensors::read() {
  const Totals before = std::exchange(last_, totals());
  Readings readings{std::chrono::duration<double>(last_.time - before.time).count()};
  readings.values.fill(NAN);
  const auto set = [&](Gauge gauge, double value) {
    readings.values[static_cast<std::size_t>(gauge)] = value;
  };
  set(Gauge::kCpuLoad, (last_.own_seconds - before.own_seconds) / readings.seconds);
  if (last_.all_ticks > before.all_ticks) {
    set(Gauge::kCpusBusy,
        (last_.busy_ticks - before.busy_ticks) / (last_.all_ticks - before.all_ticks));
  }
  double demand = 0;
  for (const auto& [thread, seconds] : last_.runnable_seconds) {
    const auto earlier = before.runnable_seconds.find(thread);
    demand += seconds - (earlier == before.runnable_seconds.end() ? 0 : earlier->second);
  }
  if (!last_.runnable_seconds.empty()) set(Gauge::kCpuDemand, demand / readings.seconds);
  if (nvml_) gpu_capacity_ = nvml_->read(set);
  return readings;
}

Sensors::Totals Sensors::totals() const {
  Totals totals{Clock::now(), static_cast<double>(std::clock()) / CLOCKS_PER_SEC};

  std::ifstream stat("/proc/stat");
  for (std::string name, rest; stat >> name && name.starts_with("cpu"); std::getline(stat, rest)) {
    if (!std::ranges::binary_search(cpus_, whole_number(name.substr(3)).value_or(-1))) continue;
    constexpr int kIdle = 3;
    constexpr int kWaitingForDisk = 4;
    double ticks = 0;
    for (int field = 0; field < 8 && stat >> ticks; ++field) {
      totals.all_ticks += ticks;
      if (field != kIdle && field != kWaitingForDisk) totals.busy_ticks += ticks;
    }
  }

  std::error_code gone;
  for (const auto& thread : std::filesystem::directory_iterator("/proc/self/task", gone)) {
    std::string name;
    double running = 0;
    double queued = 0;
    std::getline(std::ifstream(thread.path() / "comm"), name);
    if (name.starts_with("roundel")) continue;
    if (std::ifstream(thread.path() / "schedstat") >> running >> queued) {
      totals.runnable_seconds[thread.path().filename()] = (running + queued) / 1e9;
    }
  }
  return totals;
}

}  // namespace roundel::trace
