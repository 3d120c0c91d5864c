// Measures how the time of each training step divides into phases, for the report.
//
// Hooks in the framework, called its probe, say when the program enters and leaves the model, and
// the engine says when the program is blocked. Without a probe, the largest allreduce that recurs
// serves as a marker: a step ends whenever that allreduce does.
//
// With a GPU the host runs ahead of the device, so the host's times say little. Each change of
// phase then records a CUDA event on the program's stream, and is accounted for once the device has
// passed the event. The host never waits for that.
#pragma once

#include <cstdint>
#include <deque>
#include <mutex>
#include <unordered_map>
#include <vector>

#include "runtime/base/backoff.hpp"
#include "runtime/submission/operation.hpp"

namespace roundel::trace {

/// A time series that holds any number of entries in bounded memory. Each row merges `width()`
/// consecutive entries. When the rows are used up, neighbours merge and the width doubles. A plain
/// value.
template <typename Row>
class Series {
 public:
  static constexpr std::size_t kMostRows = 128;

  void add(const Row& entry) {
    if (entries_++ % width_ != 0) return rows_.back().merge(entry);
    if (rows_.size() == kMostRows) {
      for (std::size_t index = 0; index < kMostRows / 2; ++index) {
        rows_[index] = rows_[2 * index];
        rows_[index].merge(rows_[2 * index + 1]);
      }
      rows_.resize(kMostRows / 2);
      width_ *= 2;
    }
    rows_.push_back(entry);
  }

  [[nodiscard]] const std::vector<Row>& rows() const { return rows_; }
  [[nodiscard]] std::uint64_t width() const { return width_; }
  [[nodiscard]] std::uint64_t entries() const { return entries_; }

 private:
  std::vector<Row> rows_;
  std::uint64_t width_ = 1;
  std::uint64_t entries_ = 0;
};

/// What the program is doing. kWaiting is for a late peer, and kCommunication for a transfer.
enum class Phase : std::uint8_t { kData, kOther, kCompute, kEvaluation, kWaiting, kCommunication };

inline constexpr std::array<std::string_view, 6> kPhaseNames{
    "data", "other", "compute", "evaluation", "waiting", "communication"};

using PhaseSeconds = std::array<double, kPhaseNames.size()>;

/// The times and counts of one training step, or their sum over several. A plain value.
struct Steps {
  PhaseSeconds seconds{};
  std::uint64_t count = 1;
  std::uint64_t samples = 0;  // training examples
  std::uint64_t bytes = 0;    // in allreduces
  /// For medians, one of the merged steps is sampled: `drawn` has the times of the step with the
  /// lowest `lot`. A lot is a hash of the step's number, so all ranks sample the same steps, and
  /// with no period that the program could share.
  std::uint32_t lot = 0;
  PhaseSeconds drawn{};

  void merge(const Steps& other);
};

/// Everything that a StepMeter has measured so far. A plain value.
struct StepRecord {
  Series<Steps> steps;
  PhaseSeconds after_last_step{};
  double warm_up_seconds = 0;  // from init()
  std::uint64_t parameters = 0;
  bool sees_model = false;  // if false, kCompute includes the time of kOther
  int gpu = kHost;          // the device whose clock the times are from
};

/// Times the phases of one rank's training steps. Any thread may call anything.
class StepMeter {
 public:
  /// The first steps are left out, since they include compilation and the start of data loaders.
  static constexpr std::uint64_t kWarmUpSteps = 3;

  /// A scope in which the program counts as blocked in a collective. The meter may be null.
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

  // The framework's probe calls these.
  void enter(Phase phase);
  void begin_forward(std::uint64_t samples);
  /// Ends a step. The next one begins in kOther.
  void end_step(std::uint64_t parameters);
  /// Measures time on this CUDA stream from now on, in place of the host's clock.
  void follow(const gpu::Stream& stream);

  // Each ProcessSetWorker calls these.
  void count_transfers(int change);
  void note_allreduce(const Operation& operation);

  [[nodiscard]] StepRecord record();
  [[nodiscard]] bool is_warm();

 private:
  /// The end of a phase, and perhaps of a step.
  struct PhaseEnd {
    Phase ended = Phase::kOther;
    std::optional<Steps> step{};  // the counts of the step, if one ends here
    bool saw_forward = false;
    std::optional<gpu::Event> event{};
  };

  void count_waits(int change);

  // These need the mutex.
  [[nodiscard]] Phase phase() const;
  void end_phase(bool ends_step = false);
  void end_phase_on_gpu(PhaseEnd& end);
  void account_for_passed_events();
  void account_for(const PhaseEnd& end, double seconds);
  /// Whether this allreduce is the marker that ends a step. It may also choose a new marker.
  bool is_step_marker(const std::string& key, std::uint64_t bytes);
  /// Starts again, when what has been counted so far turns out not to be training steps.
  void forget_steps();

  Clock::time_point (*now_)();
  std::mutex mutex_;
  Clock::time_point begun_ = now_();
  Clock::time_point last_phase_end_ = begun_;
  Phase phase_ = Phase::kCompute;
  int waits_ = 0;
  int transfers_ = 0;
  Steps counts_;
  bool saw_forward_ = false;

  bool is_probed_ = false;  // whether a probe has ended a step

  // Until then, these find the marker allreduce.
  std::uint64_t markers_seen_ = 0;
  std::unordered_map<std::size_t, std::uint64_t> last_seen_;  // by key: markers_seen_ at that time
  std::size_t marker_key_ = 0;
  std::uint64_t marker_bytes_ = 0;
  std::uint64_t others_since_marker_ = 0;
  std::uint64_t most_others_ = 16;  // other allreduces after which a marker in warm-up is dropped

  std::optional<gpu::Stream> stream_;
  bool has_gpu_failed_ = false;
  std::deque<PhaseEnd> on_gpu_;  // the first has been accounted for
  std::vector<gpu::Event> spare_events_;

  std::uint64_t steps_seen_ = 0;
  StepRecord record_;
};

}  // namespace roundel::trace
