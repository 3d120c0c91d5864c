// The cache of known operations, which lets a ballot name an operation by a small index.
#pragma once

#include <list>
#include <string>
#include <unordered_map>
#include <vector>

#include "runtime/submission/proposal.hpp"

namespace roundel {

/// An LRU cache of the operations that the ranks have agreed on before, like Horovod's response
/// cache. Every rank makes the same changes in the same order, so a cache index means the same to
/// all. One thread at a time.
class OperationCache {
 public:
  /// The limit on the total size of keys and signatures. It bounds the memory of a program that
  /// makes up a new name in every step.
  static constexpr std::size_t kMostBytes = std::size_t{16} << 20;

  explicit OperationCache(std::size_t capacity) : capacity_(capacity), entries_(1) {}

  [[nodiscard]] CacheIndex find(const std::string& key) const;
  /// The entry that has the proposal's key and its signature too, or kNotCached.
  CacheIndex match(Proposal& proposal) const;

  /// Marks an entry as the most recently used.
  void touch(CacheIndex index) { by_age_.splice(by_age_.end(), by_age_, entries_[index].age); }

  /// The entry to erase before the next insert(), or kNotCached while there is room.
  [[nodiscard]] CacheIndex victim() const;
  /// Does nothing if there is no room. `key` must be absent.
  void insert(const std::string& key, const std::string& signature);
  void erase(CacheIndex index);

 private:
  struct Entry {
    std::string key;
    std::string signature;
    std::list<CacheIndex>::iterator age;
    std::uint64_t serial = 0;  // unlike its index, no later entry has it. It is 0 once erased
  };

  [[nodiscard]] bool is_full() const { return by_age_.size() >= capacity_ || bytes_ >= kMostBytes; }

  std::size_t capacity_;
  std::size_t bytes_ = 0;
  std::uint64_t insertions_ = 0;
  std::vector<Entry> entries_;
  std::vector<CacheIndex> free_;
  std::list<CacheIndex> by_age_;
  std::unordered_map<std::string, CacheIndex> indices_;
};

}  // namespace roundel
