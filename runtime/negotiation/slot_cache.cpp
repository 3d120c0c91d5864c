#include "runtime/negotiation/slot_cache.hpp"

namespace roundel {

Slot SlotCache::find(const std::string& key) const {
  const auto found = slots_.find(key);
  return found == slots_.end() ? kNoSlot : found->second;
}

Slot SlotCache::victim() const { return by_age_.empty() || !is_full() ? kNoSlot : by_age_.front(); }

void SlotCache::insert(const std::string& key, const std::string& signature) {
  if (is_full()) return;
  bytes_ += key.size() + signature.size();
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
  const Entry entry = std::move(entries_[slot]);
  bytes_ -= entry.key.size() + entry.signature.size();
  slots_.erase(entry.key);
  by_age_.erase(entry.age);
  free_.push_back(slot);
}

}  // namespace roundel
