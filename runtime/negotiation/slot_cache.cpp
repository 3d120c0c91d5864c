#include "runtime/negotiation/slot_cache.hpp"

namespace roundel {

Slot SlotCache::find(const std::string& key) const {
  const auto found = slots_.find(key);
  return found == slots_.end() ? kNoSlot : found->second;
}

Slot SlotCache::victim() const {
  return by_age_.empty() || by_age_.size() < capacity_ ? kNoSlot : by_age_.front();
}

void SlotCache::insert(const std::string& key, const std::string& signature) {
  if (by_age_.size() >= capacity_) return;
  if (free_.empty()) {
    free_.push_back(static_cast<Slot>(entries_.size()));
    entries_.emplace_back();
  }
  const Slot slot = free_.back();
  free_.pop_back();
  entries_[slot] = {key, signature, by_age_.insert(by_age_.end(), slot)};
  slots_.emplace(key, slot);
}

void SlotCache::erase(Slot slot) {
  slots_.erase(entries_[slot].key);
  by_age_.erase(entries_[slot].age);
  free_.push_back(slot);
}

}  // namespace roundel
