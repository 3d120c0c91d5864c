#include "runtime/engine/observer.hpp"

#include <set>

namespace roundel::watchdog {
namespace {

/// A longer gap between ticks means that this process was stopped, probably with all the others.
constexpr Time kLongestTick = 5 * kTick;
// These two bound the size of an encoded Status.
constexpr std::size_t kMostListed = 256;
constexpr std::size_t kLongestTitle = 200;

}  // namespace

void Observer::tick() {
  const Time gap = std::chrono::floor<Time>(Clock::now() - last_tick_);
  last_tick_ += gap;
  now_ += std::min(gap, kLongestTick);

  activity_ = waiters_->count() + endpoint_->progress_count();
  for (const auto& worker : *workers_) activity_ += worker->progress_count();
  quiet_for_ = quiet_.update(activity_, true, now_);

  const NcclWatch* watch = context_->gpu->nccl ? &context_->gpu->nccl->watch : nullptr;
  stalled_for_ = watch == nullptr ? Time()
                                  : gpu_work_.update(watch->finished_count(),
                                                     watch->in_flight_count() != 0, now_);
  const bool is_any_in_rendezvous = std::any_of(workers_->begin(), workers_->end(),
                                                std::mem_fn(&ProcessSetWorker::is_in_rendezvous));
  oldest_ = in_rendezvous_for_ = rendezvous_.update(waiters_->count(), is_any_in_rendezvous, now_);
  for (const auto& worker : *workers_) {
    stalled_for_ = std::max(
        stalled_for_,
        rounds_[worker->id()].update(worker->progress_count(), worker->is_in_round(), now_));
    const auto& pending = worker->pending();
    for (auto operation = pending.rbegin();
         operation != pending.rend() && !(*operation)->noticed_at; ++operation) {
      (*operation)->noticed_at = now_;
    }
    if (!pending.empty()) oldest_ = std::max(oldest_, age_of(*pending.front()));
  }
  stalled_for_ = std::max(stalled_for_, messages_.update(endpoint_->progress_count(),
                                                         endpoint_->is_transferring(), now_));
  // A receive may be posted long before its message is due, so its age counts from the wait for it.
  endpoint_->for_each([this](Operation& operation, const SharedRanks& /*partners*/) {
    if (waiter_for(operation.completion) == nullptr) return operation.noticed_at.reset();
    if (!operation.noticed_at) operation.noticed_at = now_;
    oldest_ = std::max(oldest_, age_of(operation));
  });
}

const Waiter* Observer::waiter_for(const Completion& completion) const {
  const auto found = std::ranges::find(waiters_->all(), &completion, &Waiter::completion);
  return found == waiters_->all().end() ? nullptr : *found;
}

void Observer::list(Status& status, int set, const Operation& operation, bool is_repeat,
                    const SharedRanks& partners) const {
  const Waiter* waiter = waiter_for(operation.completion);
  if (waiter == nullptr && status.pending.size() >= kMostListed) {
    ++status.unlisted;
    return;
  }
  status.pending.push_back({set, operation.title().substr(0, kLongestTitle), operation.kind,
                            !operation.request.name.empty(), is_repeat, waiter != nullptr,
                            age_of(operation), waiter != nullptr ? waiter->call_site : CallSite(),
                            partners, operation.request.tag});
}

Time Observer::age_of(const Operation& operation) const {
  // A rank in join() is meant to wait for as long as the others work, so only idle time counts.
  return operation.kind == Kind::kJoin ? quiet_for_ : now_ - operation.noticed_at.value_or(now_);
}

Status Observer::status() const {
  Status status{.pending = {},
                .members = {},
                .is_blocked = is_blocked(),
                .activity = activity_,
                .quiet_for = quiet_for_,
                .stalled_for = stalled_for_,
                .has_join = context_->has_join,
                .uses_gpu = context_->gpu->nccl || context_->gpu->staging};
  for (const auto& worker : *workers_) {
    if (!worker->is_busy() && !worker->has_work_on_gpu()) continue;
    status.members[worker->id()] = SharedRanks(RankSet::of(worker->ranks()));
    if (const Waiter* waiter = waiter_for(worker->opened())) {
      const std::string title = "a new group of " + status.members[worker->id()]->describe();
      status.pending.push_back({worker->id(), title.substr(0, kLongestTitle), Kind::kBarrier, false,
                                false, true, in_rendezvous_for_, waiter->call_site});
    }
    for (const auto& operation : worker->pending()) {
      list(status, worker->id(), *operation, worker->has_run_before(*operation));
    }
  }
  std::set<SharedRanks::Key> listed;
  endpoint_->for_each([&](const Operation& operation, const SharedRanks& partners) {
    if (listed.insert(partners.key()).second) status.partners.push_back(partners);
    list(status, operation.request.process_set, operation, false, partners);
  });
  return status;
}

bool Observer::is_blocked() const {
  const std::vector<Waiter*>& waiters = waiters_->all();
  const auto is_waiting = [&](std::thread::id thread) {
    return std::any_of(waiters.begin(), waiters.end(),
                       [&](const Waiter* waiter) { return waiter->thread == thread; });
  };
  const std::vector<std::thread::id> threads = submitters_->alive();
  return !waiters.empty() && endpoint_->is_settled() &&
         std::all_of(threads.begin(), threads.end(), is_waiting) &&
         std::none_of(waiters.begin(), waiters.end(), std::mem_fn(&Waiter::is_over)) &&
         std::all_of(workers_->begin(), workers_->end(),
                     std::mem_fn(&ProcessSetWorker::is_settled));
}

}  // namespace roundel::watchdog
