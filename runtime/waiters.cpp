#include "runtime/waiters.hpp"

namespace roundel {
namespace {

// A wait in a set with outsiders proves nothing: one of them may merely be late.
bool depends_only_on(const Waiter& waiter, const Lane& lane) {
  if (waiter.lane == &lane) return true;
  const std::vector<int>& needed = waiter.lane->ranks();
  return waiter.lane->has_reported(waiter.id) &&
         std::includes(lane.ranks().begin(), lane.ranks().end(), needed.begin(), needed.end());
}

}  // namespace

void Waiters::add(Waiter& waiter) {
  waiter.id = ++last_id_;
  waiters_.push_back(&waiter);
}

Lane::Cue Waiters::cue_for(const Lane& lane) const {
  Lane::Cue cue;
  for (const Waiter* waiter : waiters_) {
    if (cue.can_give_way || !waiter->counts_in_stalemate || waiter->is_over()) continue;
    if (!depends_only_on(*waiter, lane)) continue;
    cue.wait = waiter->id;
    cue.can_give_way = waiter->give_way == GiveWay::kInStalemate;
  }
  return cue;
}

void Waiters::release(const Lane::Stalemate& stalemate) {
  const GiveWay released =
      stalemate.someone_gives_way ? GiveWay::kInStalemate : GiveWay::kInDeadlock;
  for (Waiter* waiter : waiters_) {
    if (waiter->id == stalemate.wait && waiter->give_way == released) waiter->gave_way = true;
  }
}

}  // namespace roundel
