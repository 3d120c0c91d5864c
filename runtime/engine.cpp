#include "runtime/engine.hpp"

#include <fmt/format.h>

#include "runtime/host/text.hpp"
#include "runtime/threads.hpp"

namespace roundel {
namespace {

/// Well within the shortest grace, and long enough that few waits pay for it.
constexpr int kInterruptsBeforeLocating = 5;

}  // namespace

Engine::Engine(Site& site)
    : site_(&site),
      bell_(site.board ? &site.board->bell(static_cast<std::size_t>(site.placement.local_rank))
                       : &own_bell_),
      observer_(lanes_, waiters_, submitters_, *site.gpu),
      watchdog_(*site.transport, watchdog::Limits::from(site.settings), site.log,
                [this] { return observer_.status(); }) {
  site.gpu->wake_engine = [this] { wake(); };
  site.tracer->begin([this] {
    const std::lock_guard lock(progress_);
    swap_trace_letters();
  });
  coordinator_ = start_thread("roundel", [this] { coordinate(); });
}

Engine::~Engine() { stop(); }

void Engine::add(std::shared_ptr<Lane> lane) {
  const std::lock_guard lock(progress_);
  if (failure_) {
    lane->close(*failure_);
  } else {
    lanes_.push_back(std::move(lane));
  }
}

void Engine::wake() {
  woken_ = true;
  bell_->ring();
  if (callers_ == 0) parking_.ring();
}

void Engine::fail_everywhere(const std::string& reason) {
  const std::lock_guard lock(progress_);
  leave_all(reason);
}

void Engine::abandon(const std::string& reason) {
  const std::lock_guard lock(progress_);
  fail(reason, shm::Fate::kLostAPeer);
}

bool Engine::wait(const Completion& completion, const Lane* lane, const WaitOptions& options) {
  if (completion.done()) return true;
  trace::StepMeter* const meter = site_->tracer->meter();
  const bool holds_up_a_step = meter != nullptr && (watchdog::is_helper_thread() ||
                                                    std::this_thread::get_id() == leading_thread_);
  const trace::StepMeter::Blocked blocked(holds_up_a_step ? meter : nullptr);
  Waiter waiter{&completion, lane, options.give_way};
  ++callers_;
  const AtScopeEnd hand_back([&] {
    if (waiter.id != 0) {
      const std::lock_guard lock(progress_);
      waiters_.remove(waiter);
    }
    if (--callers_ == 0 && has_work()) parking_.ring();
  });
  // A wait is listed only once it sleeps, which keeps stalemates off the fast path.
  const bool is_patient = options.blocks_after != Clock::duration();
  const Clock::time_point patient_until =
      is_patient ? Clock::now() + options.blocks_after : Clock::time_point();
  const auto enlist = [&] {
    if (lane == nullptr || waiter.id != 0 || (is_patient && Clock::now() < patient_until)) return;
    const std::thread::id self = std::this_thread::get_id();
    waiter.thread = watchdog::is_helper_thread() ? leading_thread_.load() : self;
    waiter.counts_in_stalemate = options.give_way != GiveWay::kNever || self == leading_thread_;
    waiters_.add(waiter);
  };
  int interrupts = 0;
  const auto now_and_then = [&] {
    if (options.check_interrupt) options.check_interrupt();
    if (++interrupts != kInterruptsBeforeLocating || options.locate == nullptr) return;
    watchdog::CallSite site = options.locate();
    const std::lock_guard lock(progress_);
    waiter.site = std::move(site);
  };
  const auto is_over = [&] { return waiter.is_over() || (options.or_until && options.or_until()); };
  drive(kCallerPatience, is_over, enlist, now_and_then);
  return completion.done();
}

void Engine::stop() {
  if (!coordinator_.joinable()) return;
  site_->tracer->stop();
  stopping_ = true;
  parking_.ring();
  bell_->ring();
  coordinator_.join();
  const std::lock_guard lock(progress_);
  fail("Roundel has been shut down on this rank");
  site_->gpu->stop();
  site_->transport.reset();
}

template <typename IsOver, typename BeforeSleep, typename NowAndThen>
void Engine::drive(const Patience& patience, IsOver is_over, BeforeSleep before_sleep,
                   NowAndThen now_and_then) {
  Clock::time_point now = Clock::now();
  Clock::time_point last_progress = now;
  Clock::time_point last_check = now;
  while (!is_over()) {
    const Clock::duration idle = now - last_progress;
    bool progressed = false;
    if (idle < patience.yield) {
      if (const std::unique_lock lock(progress_, std::try_to_lock); lock) progressed = step();
      if (!progressed) idle < patience.spin ? relax_cpu() : std::this_thread::yield();
    } else {
      const std::uint32_t ticket = bell_->arm();
      std::unique_lock lock(progress_);
      before_sleep();
      progressed = step();
      const Clock::duration limit = polling_ ? polling_interval(patience, idle) : kInterruptPeriod;
      lock.unlock();
      if (!progressed && !is_over()) bell_->sleep(ticket, limit);
    }
    now = Clock::now();
    if (progressed) last_progress = now;
    if (now - last_check >= kInterruptPeriod) {
      last_check = now;
      now_and_then();
    }
  }
}

void Engine::coordinate() {
  Clock::time_point next_tick = Clock::now() + kTick;
  const auto tick_if_due = [&] {
    if (Clock::now() < next_tick) return;
    tick();
    next_tick = Clock::now() + kTick;
  };
  const auto is_needed = [this] { return !stopping_ && callers_ == 0 && has_work(); };
  while (!stopping_) {
    drive(
        kCoordinatorPatience, [&] { return !is_needed(); }, [] {}, tick_if_due);
    tick_if_due();
    const std::uint32_t ticket = parking_.arm();
    if (!stopping_ && !is_needed()) parking_.sleep(ticket, next_tick - Clock::now());
  }
}

void Engine::tick() {
  const std::lock_guard lock(progress_);
  // After a failure MPI must not be called: it may still know of buffers that have been let go.
  if (!failure_ && watchdog_.is_on()) consult_watchdog();
  swap_trace_letters();  // another rank may have started the timeline
  // Looked up before the step, so that whatever a peer did before it went still counts.
  const RankSet gone = progressed_since_tick_ || watchdog_.has_finding() ? RankSet() : gone_peers();
  if (!step(true) && !gone.empty()) {
    fail(fmt::format("{} died or failed; look for {} own error, or for an out-of-memory kill",
                     gone.describe(), gone.size() == 1 ? "its" : "their"),
         shm::Fate::kLostAPeer);
  }
  progressed_since_tick_ = false;
}

void Engine::consult_watchdog() {
  using Cause = watchdog::Finding::Cause;
  observer_.tick();
  const auto finding = watchdog_.tick(observer_.now(), observer_.stuck_for());
  if (!finding) return;
  if (!finding->accused.empty()) {
    site_->supervisor.tell(
        finding->cause == Cause::kLateness ? Milestone::kFoundLate : Milestone::kFoundSilent,
        ranges_text(finding->accused.list()));
  }
  if (finding->cause != Cause::kBreakdown) return leave_all(finding->text);
  // The program may be in no call, or its error may be caught.
  if (!observer_.has_waiter()) site_->log.write(Log::Level::kError, finding->text);
  fail(finding->text, shm::Fate::kLostAPeer);
}

void Engine::swap_trace_letters() {
  if (!failure_) site_->tracer->swap_letters(*site_->transport);
}

void Engine::leave_all(const std::string& failure) {
  for (const auto& lane : lanes_) lane->leave(Departure::kFailure, failure);
  wake();
}

void Engine::drop_closed_lanes() {
  std::string failure;
  std::erase_if(lanes_, [&](const auto& lane) {
    if (!lane->closed().done()) return false;
    failure = std::max(failure, lane->failure_heard());
    return true;
  });
  if (!failure.empty()) leave_all(failure);
}

bool Engine::step(bool answer_when_idle) {
  if (woken_) {
    busy_ = true;  // first, so that has_work() never sees both false in between
    woken_ = false;
  }
  bool progressed = false;
  try {
    if (site_->gpu->launches && !failure_) site_->gpu->launches->check();
    for (const auto& lane : lanes_) {
      Lane::Cue cue = waiters_.cue_for(*lane);
      cue.answer_when_idle = answer_when_idle;
      if (!lane->step(cue)) continue;
      progressed = true;
      waiters_.release(lane->stalemate());
    }
  } catch (const std::bad_alloc&) {
    fail(fmt::format("rank {} ran out of memory", site_->placement.rank));
    progressed = true;
  } catch (const std::exception& error) {
    fail(error.what());
    progressed = true;
  }
  if (progressed) drop_closed_lanes();

  bool busy = false;
  polling_ = false;
  for (const auto& lane : lanes_) {
    if (!lane->is_busy()) continue;
    busy = true;
    polling_ = polling_ || lane->needs_polling();
  }
  if (busy != busy_) busy_ = busy;
  if (progressed) {
    progressed_since_tick_ = true;
    bell_->ring();  // another thread may be asleep, waiting for what this step finished
  }
  return progressed;
}

RankSet Engine::gone_peers() const {
  RankSet failed;
  RankSet followed;
  for (std::size_t local = 0; site_->board && local < site_->local_ranks.size(); ++local) {
    const int rank = site_->local_ranks[local];
    const auto is_needed_by = [rank](const auto& lane) {
      return (lane->is_busy() || lane->has_work_on_gpu()) &&
             std::binary_search(lane->ranks().begin(), lane->ranks().end(), rank);
    };
    if (std::none_of(lanes_.begin(), lanes_.end(), is_needed_by)) continue;
    const shm::Fate fate = site_->board->fate_of(local);
    if (fate == shm::Fate::kFailed) failed.merge(RankSet(rank));
    if (fate == shm::Fate::kLostAPeer) followed.merge(RankSet(rank));
  }
  return failed.empty() ? followed : failed;
}

void Engine::fail(const std::string& reason, shm::Fate fate) {
  if (!failure_) failure_ = reason;
  if (site_->gpu->launches) site_->gpu->launches->abort(reason);
  if (lanes_.empty()) return;
  site_->transport->abandon();
  if (site_->board) site_->board->resign(fate);
  for (const auto& lane : lanes_) lane->close(reason);
  lanes_.clear();
  bell_->ring();
}

}  // namespace roundel
