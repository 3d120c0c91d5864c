#include "runtime/engine/engine.hpp"

#include <fmt/format.h>

#include "common/text.hpp"
#include "runtime/base/threads.hpp"

namespace roundel {
namespace {

/// How many interrupt checks pass before a wait looks up its call site. That is well within the
/// shortest deadlock timeout, and long enough that few waits pay for it.
constexpr int kInterruptsBeforeLocating = 5;
/// How many polls a caller makes before it starts to back off. They take about a microsecond in
/// all, unless there is data to move.
constexpr int kFirstPolls = 64;

}  // namespace

Engine::Engine(RankContext& context)
    : context_(&context),
      bell_(context.liveness_table ? &context.liveness_table->bell(
                                         static_cast<std::size_t>(context.placement.local_rank))
                                   : &own_bell_),
      endpoint_(context, std::bind_front(&Engine::run_in_pair, this)),
      observer_(workers_, endpoint_, waiters_, submitters_, context),
      watchdog_(*context.transport, watchdog::Timeouts::from(context.settings), context.log,
                [this] { return observer_.status(); }) {
  context.gpu->wake_engine = [this] { wake(); };
  context.tracer->begin([this] {
    const std::lock_guard lock(progress_);
    exchange_trace_messages();
  });
  coordinator_ = start_thread("roundel", [this] { coordinate(); });
}

// NOLINTNEXTLINE(bugprone-exception-escape): fmt checks our format strings as it compiles them
Engine::~Engine() { stop(); }

void Engine::add(std::shared_ptr<ProcessSetWorker> worker) {
  const std::lock_guard lock(progress_);
  if (failure_) {
    worker->close(*failure_);
  } else {
    workers_.push_back(std::move(worker));
  }
}

std::vector<std::shared_ptr<ProcessSetWorker>> Engine::workers() {
  const std::lock_guard lock(progress_);
  return workers_;
}

void Engine::wake() {
  woken_ = true;
  bell_->ring();
  if (callers_ == 0) coordinator_bell_.ring();
}

void Engine::try_to_finish(const Completion& completion) {
  if (const std::unique_lock lock(progress_, std::try_to_lock); lock) {
    for (int polls = 0; polls < kFirstPolls && !completion.done() && poll();) ++polls;
  }
  if (!completion.done() || has_work()) wake();
}

std::vector<std::shared_ptr<Operation>> Engine::gpu_operations_of(ProcessSetWorker& worker) {
  const std::lock_guard lock(progress_);
  return worker.gpu_operations();
}

void Engine::watch_on_gpu(std::shared_ptr<Operation> operation) {
  const std::lock_guard lock(progress_);
  if (context_->gpu->nccl) context_->gpu->nccl->watch.watch(std::move(operation));
}

void Engine::fail_everywhere(const std::string& reason) {
  const std::lock_guard lock(progress_);
  leave_all(reason);
}

void Engine::abandon(const std::string& reason) {
  const std::lock_guard lock(progress_);
  fail(reason, shm::Liveness::kLostAPeer);
}

bool Engine::wait(Waiter waiter, const WaitOptions& options) {
  const Completion& completion = *waiter.completion;
  if (completion.done()) return true;
  trace::StepMeter* const meter = context_->tracer->meter();
  const bool holds_up_a_step = meter != nullptr && (watchdog::is_helper_thread() ||
                                                    std::this_thread::get_id() == leading_thread_);
  const trace::StepMeter::Blocked blocked(holds_up_a_step ? meter : nullptr);
  waiter.defer = options.defer;
  ++callers_;
  const AtScopeEnd on_return([&] {
    if (waiter.id != 0) {
      const std::lock_guard lock(progress_);
      waiters_.remove(waiter);
    }
    if (--callers_ == 0 && has_work()) coordinator_bell_.ring();
  });
  // A wait is added to waiters_ only once it sleeps, which keeps stalemate detection off the fast
  // path.
  const bool has_grace = options.blocks_after != Clock::duration();
  const Clock::time_point grace_ends =
      has_grace ? Clock::now() + options.blocks_after : Clock::time_point();
  const auto list_waiter = [&] {
    if (!waiter.is_listed || waiter.id != 0 || (has_grace && Clock::now() < grace_ends)) return;
    const std::thread::id self = std::this_thread::get_id();
    waiter.thread = watchdog::is_helper_thread() ? leading_thread_.load() : self;
    waiter.counts_in_stalemate =
        waiter.worker != nullptr && (options.defer != Defer::kNever || self == leading_thread_);
    waiters_.add(waiter);
  };
  int interrupts = 0;
  const auto now_and_then = [&] {
    if (options.check_interrupt) options.check_interrupt();
    if (++interrupts != kInterruptsBeforeLocating || options.locate == nullptr) return;
    watchdog::CallSite call_site = options.locate();
    const std::lock_guard lock(progress_);
    waiter.call_site = std::move(call_site);
  };
  const auto is_over = [&] { return waiter.is_over() || (options.or_until && options.or_until()); };
  // A small operation ends within these polls, which read no clock and take the lock only once.
  if (const std::unique_lock lock(progress_, std::try_to_lock); lock) {
    for (int polls = 0; polls < kFirstPolls && !completion.done(); ++polls) poll();
  }
  if (completion.done()) return true;
  drive(kCallerBackoff, is_over, list_waiter, now_and_then);
  return completion.done();
}

void Engine::stop() {
  if (!coordinator_.joinable()) return;
  context_->tracer->stop();
  stopping_ = true;
  coordinator_bell_.ring();
  bell_->ring();
  coordinator_.join();
  const std::lock_guard lock(progress_);
  if (!failure_) endpoint_.tick();  // so that no message is left unread in the transport
  fail("Roundel has been shut down on this rank");
  context_->gpu->stop();
  context_->transport.reset();
}

template <typename IsOver, typename BeforeSleep, typename NowAndThen>
void Engine::drive(const Backoff& backoff, IsOver is_over, BeforeSleep before_sleep,
                   NowAndThen now_and_then) {
  Clock::time_point now = Clock::now();
  Clock::time_point last_progress = now;
  Clock::time_point last_check = now;
  while (!is_over()) {
    const Clock::duration idle = now - last_progress;
    bool progressed = false;
    if (idle < backoff.yield) {
      if (const std::unique_lock lock(progress_, std::try_to_lock); lock) progressed = poll();
      if (!progressed) idle < backoff.spin ? relax_cpu() : std::this_thread::yield();
    } else {
      const std::uint32_t armed = bell_->arm();
      std::unique_lock lock(progress_);
      before_sleep();
      progressed = poll();
      const Clock::duration limit = backoff.sleep_after(idle, polled_hops_);
      lock.unlock();
      if (!progressed && !is_over()) {
        limit == Clock::duration() ? std::this_thread::yield() : bell_->sleep(armed, limit);
      }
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
        kCoordinatorBackoff, [&] { return !is_needed(); }, [] {}, tick_if_due);
    tick_if_due();
    const std::uint32_t armed = coordinator_bell_.arm();
    if (!stopping_ && !is_needed()) coordinator_bell_.sleep(armed, next_tick - Clock::now());
  }
}

void Engine::tick() {
  const std::lock_guard lock(progress_);
  // After a failure MPI must not be called: it may still hold pointers to freed buffers.
  if (!failure_ && watchdog_.is_on()) consult_watchdog();
  exchange_trace_messages();  // another rank may have started the timeline
  // Look for dead peers before the poll, so that whatever a peer did before it died still counts.
  const RankSet gone =
      progressed_since_tick_ || watchdog_.has_breakdown() ? RankSet() : gone_peers();
  if (!poll(true) && !gone.empty()) {
    fail(fmt::format("{} died or failed; look for {} own error, or for an out-of-memory kill",
                     gone.describe(), gone.size() == 1 ? "its" : "their"),
         shm::Liveness::kLostAPeer);
  }
  if (endpoint_.tick()) bell_->ring();
  progressed_since_tick_ = false;
}

void Engine::consult_watchdog() {
  using Cause = watchdog::Hang::Cause;
  observer_.tick();
  const auto hang = watchdog_.tick(observer_.now(), observer_.stuck_for());
  if (!hang) return;
  if (!hang->culprits.empty()) {
    context_->supervisor.report(
        hang->cause == Cause::kLateness ? Milestone::kFoundLate : Milestone::kFoundSilent,
        ranges_text(hang->culprits.list()));
  }
  if (hang->cause != Cause::kBreakdown) return leave_all(hang->text);
  // If no thread is waiting, nothing would raise the error, so it is logged.
  if (!observer_.has_waiter()) context_->log.write(Log::Level::kError, hang->text);
  fail(hang->text, shm::Liveness::kLostAPeer);
}

void Engine::exchange_trace_messages() {
  if (!failure_) context_->tracer->exchange_messages(*context_->transport);
}

void Engine::leave_all(const std::string& failure) {
  for (const auto& worker : workers_) worker->leave(Departure::kFailure, failure);
  // While there are workers, sends and receives are failed only after their last round, which tells
  // the peers the reason.
  if (workers_.empty()) {
    endpoint_.fail(failure);
    endpoint_.close();
  }
  wake();
}

void Engine::run_in_pair(int peer, std::shared_ptr<Operation> operation) {
  std::shared_ptr<ProcessSetWorker>& worker = pairs_[peer];
  if (!worker) {
    const auto [lower, higher] = std::minmax(peer, context_->placement.rank);
    worker = workers_.emplace_back(std::make_shared<ProcessSetWorker>(
        *context_, pair_id(lower, higher), std::vector{lower, higher}));
  }
  worker->submit(std::move(operation));
}

void Engine::drop_closed_workers() {
  std::string failure;
  std::erase_if(workers_, [&](const auto& worker) {
    if (!worker->closed().done()) return false;
    failure = std::max(failure, worker->failure_heard());
    if (worker->id() == 0) endpoint_.hear_of_departure(worker->leavers());
    return true;
  });
  if (failure.empty()) return;
  endpoint_.fail(failure);
  leave_all(failure);
}

bool Engine::poll(bool answer_when_idle) {
  if (woken_) {
    busy_ = true;  // first, so that has_work() never sees both false in between
    woken_ = false;
  }
  bool progressed = false;
  try {
    if (context_->gpu->nccl && !failure_) context_->gpu->nccl->watch.check();
    progressed = endpoint_.poll();
    for (const auto& worker : workers_) {
      ProcessSetWorker::PollInput input = waiters_.poll_input_for(*worker);
      input.answer_when_idle = answer_when_idle;
      if (!worker->poll(input)) continue;
      progressed = true;
      waiters_.release(worker->stalemate());
    }
  } catch (const std::bad_alloc&) {
    fail(
        fmt::format("rank {} ran out of memory on its host; ask for more memory, or run fewer "
                    "ranks on each host",
                    context_->placement.rank));
    progressed = true;
  } catch (const std::exception& error) {
    fail(error.what());
    progressed = true;
  }
  if (progressed) drop_closed_workers();

  bool busy = endpoint_.is_busy();
  polled_hops_ = endpoint_.needs_polling() ? 1 : 0;
  for (const auto& worker : workers_) {
    if (!worker->is_busy()) continue;
    busy = true;
    polled_hops_ = std::max(polled_hops_, worker->polled_hops());
  }
  if (busy != busy_) busy_ = busy;
  if (progressed) {
    progressed_since_tick_ = true;
    bell_->ring();  // another thread may be asleep, waiting for what this poll finished
  }
  return progressed;
}

RankSet Engine::gone_peers() const {
  RankSet failed;
  RankSet failed_after_a_peer;
  for (std::size_t local = 0; context_->liveness_table && local < context_->local_ranks.size();
       ++local) {
    const int rank = context_->local_ranks[local];
    const auto is_needed_by = [rank](const auto& worker) {
      return (worker->is_busy() || worker->has_work_on_gpu()) &&
             std::binary_search(worker->ranks().begin(), worker->ranks().end(), rank);
    };
    const bool is_in_collective = std::any_of(workers_.begin(), workers_.end(), is_needed_by);
    if (!is_in_collective && !endpoint_.needs(rank)) continue;
    const shm::Liveness liveness = context_->liveness_table->liveness_of(local);
    if (!is_in_collective && !endpoint_.needs(rank)) continue;  // it has just shut down in order
    if (liveness == shm::Liveness::kFailed) failed.merge(RankSet(rank));
    if (liveness == shm::Liveness::kLostAPeer) failed_after_a_peer.merge(RankSet(rank));
  }
  return failed.empty() ? failed_after_a_peer : failed;
}

void Engine::fail(const std::string& reason, shm::Liveness liveness) {
  const bool is_first = !failure_;
  if (is_first) failure_ = reason;
  if (context_->gpu->nccl) context_->gpu->nccl->watch.abort(reason);
  endpoint_.fail(reason);
  bell_->ring();
  if (workers_.empty()) {
    if (is_first) endpoint_.close();  // after a failure, the transport must not be called
    return;
  }
  context_->transport->abandon();
  if (context_->liveness_table) context_->liveness_table->mark_stopped(liveness);
  for (const auto& worker : workers_) worker->close(reason);
  workers_.clear();
  bell_->ring();
}

}  // namespace roundel
