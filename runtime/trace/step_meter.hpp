// Splits each training step into phases.
//
// A framework's probe says when the program enters and leaves the model, and the engine says when
// it is blocked. With no probe, a step ends whenever the largest recurring allreduce does.
//
// On a GPU the host runs ahead, and its times say little. So each change of phase is an event on
// the program's stream, and is booked once the device has passed it. The host never waits for that.
#pragma once

#include <deque>
#include <mutex>
#include <unordered_map>

#include "runtime/base/backoff.hpp"
#include "runtime/submission/operation.hpp"
#include "runtime/trace/series.hpp"

namespace roundel::trace {

enum class Phase : std::uint8_t { kData, kOther, kCompute, kEvaluation, kWaiting, kCommunication };

inline constexpr std::array<std::string_view, 6> kPhaseNames{
    "data", "other", "compute", "evaluation", "waiting", "communication"};

using PhaseSeconds = std::array<double, kPhaseNames.size()>;

/// One step, or the sum of several. A plain value.
struct Steps {
  PhaseSeconds seconds{};
  std::uint64_t count = 1;
  std::uint64_t samples = 0;  // of data
  std::uint64_t bytes = 0;    // in allreduces
  /// The step with the lowest lot is kept whole, for medians. A lot is a hash of the step's number,
  /// so all ranks keep the same steps, and in no rhythm that the program could share.
  std::uint32_t lot = 0;
  PhaseSeconds drawn{};

  void merge(const Steps& other);
};

/// A plain value.
struct StepRecord {
  Series<Steps> steps;
  PhaseSeconds after_last_step{};
  double warm_up_seconds = 0;  // from init()
  std::uint64_t parameters = 0;
  bool sees_model = false;  // without which compute includes kOther
  int gpu = kHost;          // whose clock it is on
};

/// Any thread may call anything.
class StepMeter {
 public:
  /// These hold compilation and the start of data loaders.
  static constexpr std::uint64_t kWarmUpSteps = 3;

  /// While one lives, the program counts as blocked. A null meter is allowed.
  class Blocked {
   public:
    explicit Blocked(StepMeter* meter) : meter_(meter) { count(1); }
    Blocked(const Blocked&) = delete;
    Blocked& operator=(const Blocked&) = delete;
    ~Blocked() { count(-1); }

   private:
    void count(int change) {
      if (meter_ != nullptr) meter_->count_waits(change);
    }

    StepMeter* meter_;
  };

  explicit StepMeter(Clock::time_point (*now)() = Clock::now) : now_(now) {}

  // These are for probes.
  void enter(Phase phase);
  void begin_forward(std::uint64_t samples);
  /// The next one begins in kOther.
  void end_step(std::uint64_t parameters);
  /// From now on, time is that of this stream.
  void follow(const gpu::Stream& stream);

  // These are for lanes.
  void count_transfers(int change);
  void note_allreduce(const Operation& operation);

  [[nodiscard]] StepRecord record();
  [[nodiscard]] bool is_warm();

 private:
  /// A change of phase.
  struct Stamp {
    Phase ended = Phase::kOther;
    std::optional<Steps> step{};  // if one ends here: its counts
    bool saw_forward = false;
    std::optional<gpu::Event> event{};
  };

  void count_waits(int change);

  // These need the mutex.
  [[nodiscard]] Phase phase() const;
  void stamp(bool ends_step = false);
  void stamp_on_gpu(Stamp& stamp);
  void book_what_the_gpu_has_passed();
  void book(const Stamp& stamp, double seconds);
  bool sets_the_pace(const std::string& key, std::uint64_t bytes);
  /// For when what has been counted so far turns out not to be steps.
  void forget_steps();

  Clock::time_point (*now_)();
  std::mutex mutex_;
  Clock::time_point begun_ = now_();
  Clock::time_point last_stamp_ = begun_;
  Phase phase_ = Phase::kCompute;
  int waits_ = 0;
  int transfers_ = 0;
  Steps counts_;
  bool saw_forward_ = false;

  bool is_probed_ = false;
  std::uint64_t beats_ = 0;  // of allreduces that have set the pace
  std::unordered_map<std::size_t, std::uint64_t> last_seen_;  // by key, in beats
  std::size_t pace_key_ = 0;
  std::uint64_t pace_bytes_ = 0;
  std::uint64_t others_since_beat_ = 0;
  std::uint64_t patience_ = 16;  // with a pace that has made no step yet, in other allreduces

  std::optional<gpu::Stream> stream_;
  bool has_gpu_failed_ = false;
  std::deque<Stamp> on_gpu_;  // the first has been booked
  std::vector<gpu::Event> spare_events_;

  std::uint64_t steps_booked_ = 0;
  StepRecord record_;
};

}  // namespace roundel::trace
