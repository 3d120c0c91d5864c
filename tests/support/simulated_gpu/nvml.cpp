// A fake libnvidia-ml.so.1, with the signatures of nvml.h. The simulation's bus ids are "a",
// "b" and so on, and GPU 1 is like one under MIG, which does not say how busy it is.
#include <array>
#include <cstdlib>

namespace {

constexpr int kUninitialized = 1;
constexpr int kNotSupported = 3;

/// One fake GPU, to which an nvmlDevice_t points.
struct Card {
  unsigned celsius;
  bool is_partitioned;
};

std::array<Card, 2> cards{{{61, false}, {88, true}}};
bool is_started = false;

}  // namespace

// NOLINTBEGIN(readability-identifier-naming): NVIDIA's names
extern "C" {

struct nvmlUtilization_t {
  unsigned int gpu, memory;
};
struct nvmlMemory_t {
  unsigned long long total, free, used;  // NOLINT(google-runtime-int)
};

int nvmlInit_v2() {
  is_started = true;
  return 0;
}

int nvmlShutdown() {
  is_started = false;
  return 0;
}

int nvmlDeviceGetHandleByPciBusId_v2(const char* bus_id, Card** card) {
  *card = &cards.at(static_cast<std::size_t>(bus_id[0] - 'a'));
  return is_started ? 0 : kUninitialized;
}

int nvmlDeviceGetUtilizationRates(Card* card, nvmlUtilization_t* rates) {
  *rates = {97, 12};
  return card->is_partitioned ? kNotSupported : 0;
}

int nvmlDeviceGetMemoryInfo(Card* /*card*/, nvmlMemory_t* memory) {
  *memory = {80ULL << 30, 50ULL << 30, 30ULL << 30};
  return 0;
}

int nvmlDeviceGetTemperature(Card* card, int sensor, unsigned* celsius) {
  *celsius = card->celsius;
  return sensor == 0 ? 0 : kNotSupported;
}

int nvmlDeviceGetPowerUsage(Card* /*card*/, unsigned* milliwatts) {
  *milliwatts = 312'500;
  return 0;
}

}  // extern "C"
// NOLINTEND(readability-identifier-naming)
