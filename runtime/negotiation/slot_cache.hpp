#pragma once

#include <list>
#include <unordered_map>

#include "runtime/negotiation/ballot.hpp"

namespace roundel {

/// The operations that the ranks have agreed on before. Every rank makes the same changes in the
/// same order, so a slot means the same to all. One thread at a time.
class SlotCache {
 public:
  /// Of keys and signatures. It bounds a program that makes up a new name in every step.
  static constexpr std::size_t kMostBytes = std::size_t{16} << 20;

  explicit SlotCache(std::size_t capacity) : capacity_(capacity), entries_(1) {}

  [[nodiscard]] Slot find(const std::string& key) const;
  [[nodiscard]] const std::string& signature(Slot slot) const { return entries_[slot].signature; }

  /// Marks a slot as the most recently used.
  void touch(Slot slot) { by_age_.splice(by_age_.end(), by_age_, entries_[slot].age); }

  /// The slot to erase before the next insert(), or kNoSlot while there is room.
  [[nodiscard]] Slot victim() const;
  /// Does nothing if there is no room. `key` must be absent.
  void insert(const std::string& key, const std::string& signature);
  void erase(Slot slot);

 private:
  struct Entry {
    std::string key;
    std::string signature;
    std::list<Slot>::iterator age;
  };

  [[nodiscard]] bool is_full() const { return by_age_.size() >= capacity_ || bytes_ >= kMostBytes; }

  std::size_t capacity_;
  std::size_t bytes_ = 0;
  std::vector<Entry> entries_;
  std::vector<Slot> free_;
  std::list<Slot> by_age_;
  std::unordered_map<std::string, Slot> slots_;
};

}  // namespace roundel
