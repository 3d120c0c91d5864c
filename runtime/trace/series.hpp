#pragma once

#include <cstdint>
#include <vector>

namespace roundel::trace {

/// A time series that holds any number of entries in bounded memory. Each row merges `width()`
/// consecutive entries. When the rows are used up, neighbours merge and the width doubles. A plain
/// value.
template <typename Row>
class Series {
 public:
  static constexpr std::size_t kMostRows = 128;

  void add(const Row& entry) {
    if (entries_++ % width_ != 0) return rows_.back().merge(entry);
    if (rows_.size() == kMostRows) {
      for (std::size_t at = 0; at < kMostRows / 2; ++at) {
        rows_[at] = rows_[2 * at];
        rows_[at].merge(rows_[2 * at + 1]);
      }
      rows_.resize(kMostRows / 2);
      width_ *= 2;
    }
    rows_.push_back(entry);
  }

  [[nodiscard]] const std::vector<Row>& rows() const { return rows_; }
  [[nodiscard]] std::uint64_t width() const { return width_; }
  [[nodiscard]] std::uint64_t entries() const { return entries_; }

 private:
  std::vector<Row> rows_;
  std::uint64_t width_ = 1;
  std::uint64_t entries_ = 0;
};

}  // namespace roundel::trace
