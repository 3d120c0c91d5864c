#include "runtime/negotiation/operation_cache.hpp"

#include <utility>

namespace roundel {

CacheIndex OperationCache::find(const std::string& key) const {
  const auto found = indices_.find(key);
  return found == indices_.end() ? kNotCached : found->second;
}

CacheIndex OperationCache::match(Proposal& proposal) const {
  if (proposal.cache_serial == 0 ||
      entries_[proposal.cache_index].serial != proposal.cache_serial) {
    const CacheIndex index = find(proposal.cache_key());
    proposal.cache_index = entries_[index].signature == proposal.signature ? index : kNotCached;
    proposal.cache_serial = entries_[proposal.cache_index].serial;
  }
  return proposal.cache_index;
}

CacheIndex OperationCache::victim() const {
  return by_age_.empty() || !is_full() ? kNotCached : by_age_.front();
}

void OperationCache::insert(const std::string& key, const std::string& signature) {
  if (is_full()) return;
  bytes_ += key.size() + signature.size();
  if (free_.empty()) {
    free_.push_back(static_cast<CacheIndex>(entries_.size()));
    entries_.emplace_back();
  }
  const CacheIndex index = free_.back();
  free_.pop_back();
  entries_[index] = {key, signature, by_age_.insert(by_age_.end(), index), ++insertions_};
  indices_.emplace(key, index);
}

void OperationCache::erase(CacheIndex index) {
  const Entry entry = std::exchange(entries_[index], {});
  bytes_ -= entry.key.size() + entry.signature.size();
  indices_.erase(entry.key);
  by_age_.erase(entry.age);
  free_.push_back(index);
}

}  // namespace roundel
