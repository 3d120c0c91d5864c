#pragma once

#include <list>
#include <unordered_map>

#include "runtime/negotiation/ballot.hpp"

namespace roundel {

/// The operations that the ranks have agreed on before. Every rank makes the same changes in the
/// same order, so a slot means the same to all. One thread at a time.
class OperationCache {
 public:
  /// Of keys and signatures. It bounds a program that makes up a new name in every step.
  static constexpr std::size_t kMostBytes = std::size_t{16} << 20;

  explicit OperationCache(std::size_t capacity) : capacity_(capacity), entries_(1) {}

  [[nodiscard]] CacheIndex find(const std::string& key) const;
  [[nodiscard]] const std::string& signature(CacheIndex index) const {
    return entries_[index].signature;
  }

  /// Marks a slot as the most recently used.
  void touch(CacheIndex index) { by_age_.splice(by_age_.end(), by_age_, entries_[index].age); }

  /// The slot to erase before the next insert(), or kNotCached while there is room.
  [[nodiscard]] CacheIndex victim() const;
  /// Does nothing if there is no room. `key` must be absent.
  void insert(const std::string& key, const std::string& signature);
  void erase(CacheIndex index);

 private:
  struct Entry {
    std::string key;
    std::string signature;
    std::list<CacheIndex>::iterator age;
  };

  [[nodiscard]] bool is_full() const { return by_age_.size() >= capacity_ || bytes_ >= kMostBytes; }

  std::size_t capacity_;
  std::size_t bytes_ = 0;
  std::vector<Entry> entries_;
  std::vector<CacheIndex> free_;
  std::list<CacheIndex> by_age_;
  std::unordered_map<std::string, CacheIndex> indices_;
};

}  // namespace roundel
