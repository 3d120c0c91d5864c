#include "runtime/engine/waiters.hpp"

namespace roundel {
namespace {

// Whether only members of `worker` can end the wait. A wait that needs a rank outside the process
// set proves no stalemate, since that rank may merely be late.
bool depends_only_on(const Waiter& waiter, const ProcessSetWorker& worker) {
  if (waiter.worker == &worker) return true;
  const std::vector<int>& needed = waiter.worker->ranks();
  return waiter.worker->has_reported(waiter.id) &&
         std::includes(worker.ranks().begin(), worker.ranks().end(), needed.begin(), needed.end());
}

}  // namespace

void Waiters::add(Waiter& waiter) {
  waiter.id = ++last_id_;
  waiters_.push_back(&waiter);
}

ProcessSetWorker::PollInput Waiters::poll_input_for(const ProcessSetWorker& worker) const {
  ProcessSetWorker::PollInput input;
  for (const Waiter* waiter : waiters_) {
    if (input.can_defer || !waiter->counts_in_stalemate || waiter->is_over()) continue;
    if (!depends_only_on(*waiter, worker)) continue;
    input.wait = waiter->id;
    input.can_defer = waiter->defer == Defer::kWhenAllBlocked;
  }
  return input;
}

void Waiters::release(const ProcessSetWorker::Stalemate& stalemate) {
  const Defer released = stalemate.someone_defers ? Defer::kWhenAllBlocked : Defer::kAsLastResort;
  for (Waiter* waiter : waiters_) {
    if (waiter->id == stalemate.wait && waiter->defer == released) waiter->has_deferred = true;
  }
}

}  // namespace roundel
