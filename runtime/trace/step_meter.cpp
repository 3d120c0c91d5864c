#include "runtime/trace/step_meter.hpp"

#include <utility>

#include "runtime/base/hash.hpp"

namespace roundel::trace {
namespace {

constexpr std::size_t kMostKeysSeen = 4096;
/// An allreduce that is larger than the marker, but recurs only after more markers than this,
/// belongs to an epoch and not to a step.
constexpr std::uint64_t kMostMarkersInAStep = 64;
/// This is more than CUDA lets a host enqueue ahead of the device.
constexpr std::size_t kMostEventsOnGpu = 4096;

double& seconds_in(PhaseSeconds& seconds, Phase phase) {
  return seconds[static_cast<std::size_t>(phase)];
}

double seconds_of(Clock::duration time) { return std::chrono::duration<double>(time).count(); }

}  // namespace

void Steps::merge(const Steps& other) {
  for (std::size_t index = 0; index < seconds.size(); ++index)
    seconds[index] += other.seconds[index];
  count += other.count;
  samples += other.samples;
  bytes += other.bytes;
  if (other.lot < lot) std::tie(lot, drawn) = std::tie(other.lot, other.drawn);
}

void StepMeter::enter(Phase phase) {
  const std::lock_guard lock(mutex_);
  if (phase == phase_) return;
  end_phase();
  phase_ = phase;
}

void StepMeter::begin_forward(std::uint64_t samples) {
  const std::lock_guard lock(mutex_);
  end_phase();
  phase_ = Phase::kCompute;
  counts_.samples += samples;
  saw_forward_ = true;
}

void StepMeter::end_step(std::uint64_t parameters) {
  const std::lock_guard lock(mutex_);
  if (!std::exchange(is_probed_, true)) forget_steps();
  record_.parameters = parameters;
  end_phase(true);
  phase_ = Phase::kOther;
}

void StepMeter::follow(const gpu::Stream& stream) {
  const std::lock_guard lock(mutex_);
  if (has_gpu_failed_) return;
  if (record_.gpu != stream.device().ordinal()) {
    on_gpu_.clear();
    spare_events_.clear();
  }
  record_.gpu = stream.device().ordinal();
  stream_ = stream;
}

void StepMeter::count_waits(int change) {
  const std::lock_guard lock(mutex_);
  end_phase();
  waits_ += change;
}

void StepMeter::count_transfers(int change) {
  const std::lock_guard lock(mutex_);
  if (waits_ > 0 && !stream_) end_phase();
  transfers_ += change;
}

void StepMeter::note_allreduce(const Operation& operation) {
  const std::uint64_t bytes = bytes_of(operation.request);
  const std::lock_guard lock(mutex_);
  counts_.bytes += bytes;
  if (!is_probed_ && is_step_marker(operation.cache_key(), bytes)) end_phase(true);
}

StepRecord StepMeter::record() {
  const std::lock_guard lock(mutex_);
  return record_;
}

bool StepMeter::is_warm() {
  const std::lock_guard lock(mutex_);
  return steps_seen_ >= kWarmUpSteps;
}

/// On a GPU's stream a late peer looks like a transfer, so both count as communication here, and
/// the report tells them apart.
Phase StepMeter::phase() const {
  if (waits_ == 0) return phase_;
  return transfers_ > 0 || stream_ ? Phase::kCommunication : Phase::kWaiting;
}

void StepMeter::end_phase(bool ends_step) {
  PhaseEnd end{phase()};
  if (ends_step) {
    end.step = std::exchange(counts_, {});
    end.saw_forward = std::exchange(saw_forward_, false) && is_probed_;
  }
  const Clock::time_point before = std::exchange(last_phase_end_, now_());
  if (stream_) {
    try {
      return end_phase_on_gpu(end);
    } catch (const CollectiveError&) {  // the program's own next CUDA call reports the error
      has_gpu_failed_ = true;
      stream_.reset();
    }
  }
  account_for(end, seconds_of(last_phase_end_ - before));
}

void StepMeter::end_phase_on_gpu(PhaseEnd& end) {
  if (stream_->is_capturing()) return;
  if (end.step || end.ended == Phase::kEvaluation || on_gpu_.size() >= kMostEventsOnGpu) {
    account_for_passed_events();
  }
  if (on_gpu_.size() >= kMostEventsOnGpu && !end.step) return;
  if (spare_events_.empty()) spare_events_.push_back(gpu::Event::timed(stream_->device()));
  stream_->record(end.event.emplace(std::move(spare_events_.back())));
  spare_events_.pop_back();
  if (on_gpu_.empty()) account_for(end, 0);
  on_gpu_.push_back(std::move(end));
}

void StepMeter::account_for_passed_events() {
  // Every entry of on_gpu_ has an event.
  for (; on_gpu_.size() > 1; on_gpu_.pop_front()) {
    gpu::Event& from = *on_gpu_[0].event;
    const gpu::Event& to = *on_gpu_[1].event;
    if (!to.has_passed() || !from.has_passed()) return;
    account_for(on_gpu_[1], std::max(to.seconds_since(from), 0.0));  // their streams may differ
    spare_events_.push_back(std::move(from));
  }
}

void StepMeter::account_for(const PhaseEnd& end, double seconds) {
  seconds_in(record_.after_last_step, end.ended) += seconds;
  if (!end.step) return;
  Steps step = *end.step;
  step.seconds = std::exchange(record_.after_last_step, {});
  if (++steps_seen_ <= kWarmUpSteps) {
    record_.warm_up_seconds = seconds_of(last_phase_end_ - begun_);
    return;
  }
  // Without a forward pass in sight, all of kOther counts as compute. That happens if the model is
  // inside a compiled function, or if the probe does not know the optimizer.
  if (!end.saw_forward) {
    seconds_in(step.seconds, Phase::kCompute) +=
        std::exchange(seconds_in(step.seconds, Phase::kOther), 0);
  }
  record_.sees_model = record_.sees_model || end.saw_forward;
  step.lot = static_cast<std::uint32_t>(scrambled(steps_seen_) >> 32);
  step.drawn = step.seconds;
  record_.steps.add(step);
}

bool StepMeter::is_step_marker(const std::string& key, std::uint64_t bytes) {
  const std::size_t hash = std::hash<std::string>()(key);
  // Drop a marker that has stopped recurring: it may belong to start-up only. If instead a step has
  // many other allreduces, the marker is soon chosen again, with a higher limit.
  if (marker_bytes_ > 0 && steps_seen_ <= kWarmUpSteps && ++others_since_marker_ > most_others_) {
    most_others_ *= 4;
    marker_key_ = marker_bytes_ = 0;
    last_seen_.clear();
  }
  if (bytes > marker_bytes_) {
    if (last_seen_.size() == kMostKeysSeen) last_seen_.clear();
    const auto [seen, is_new] = last_seen_.try_emplace(hash, markers_seen_);
    if (is_new || markers_seen_ - std::exchange(seen->second, markers_seen_) > kMostMarkersInAStep)
      return false;
    marker_key_ = hash;
    marker_bytes_ = bytes;
    forget_steps();
  }
  if (hash != marker_key_) return false;
  ++markers_seen_;
  others_since_marker_ = 0;
  return true;
}

void StepMeter::forget_steps() {
  record_.steps = {};
  steps_seen_ = 0;
}

}  // namespace roundel::trace
