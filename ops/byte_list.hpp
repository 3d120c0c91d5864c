// A scatter-gather list, which lets back ends fuse tensors without packing them first.
#pragma once

#include <algorithm>
#include <cstddef>
#include <span>
#include <vector>

namespace roundel {

/// A list of buffers that is addressed as one sequence of bytes, like an array of iovec. A *run* is
/// a contiguous part of it. The list owns no bytes, and is safe to read from several threads.
class ByteList {
 public:
  ByteList() = default;
  ByteList(void* data, std::size_t size) { append(data, size); }

  void append(void* data, std::size_t size) {
    if (size != 0) pieces_.push_back({static_cast<std::byte*>(data), this->size() + size});
  }
  void append(const ByteList& other);
  /// Empties the list, and keeps its capacity.
  void clear() { pieces_.clear(); }

  [[nodiscard]] std::size_t size() const { return pieces_.empty() ? 0 : pieces_.back().end; }

  [[nodiscard]] bool has_several_runs() const { return pieces_.size() > 1; }
  [[nodiscard]] std::size_t run_count() const { return pieces_.size(); }
  [[nodiscard]] std::span<std::byte> run(std::size_t index) const {
    return {pieces_[index].data, pieces_[index].end - (index == 0 ? 0 : pieces_[index - 1].end)};
  }

  /// The bytes from `offset` to the end of the buffer that holds it. Needs offset < size().
  [[nodiscard]] std::span<std::byte> run_at(std::size_t offset) const {
    const auto piece =
        std::upper_bound(pieces_.begin(), pieces_.end(), offset,
                         [](std::size_t value, const Piece& next) { return value < next.end; });
    const std::size_t begin = piece == pieces_.begin() ? 0 : std::prev(piece)->end;
    return {piece->data + (offset - begin), piece->end - offset};
  }

  /// How many of the `length` bytes at `offset` lie within the list. The calls below clip their
  /// ranges in the same way.
  [[nodiscard]] std::size_t available(std::size_t offset, std::size_t length) const {
    return offset < size() ? std::min(length, size() - offset) : 0;
  }

  [[nodiscard]] ByteList slice(std::size_t offset, std::size_t length) const;
  /// Slice number `index` of those that split() makes.
  [[nodiscard]] ByteList share(std::size_t index, std::size_t parts, std::size_t unit) const;
  void read(std::size_t offset, std::size_t length, std::byte* destination) const;
  void write(std::size_t offset, std::size_t length, const std::byte* source) const;

  /// Copies to the same offsets of `other`, skipping bytes that the two share.
  void copy_to(const ByteList& other, std::size_t offset, std::size_t length) const;

  /// Splits the list into `parts` consecutive slices of whole `unit`s. The first slices take the
  /// remainder.
  [[nodiscard]] std::vector<ByteList> split(std::size_t parts, std::size_t unit) const;

 private:
  /// One buffer, and the offset in the list at which it ends.
  struct Piece {
    std::byte* data;
    std::size_t end;
  };

  template <typename Visit>
  void for_each_run(std::size_t offset, std::size_t length, Visit visit) const;

  std::vector<Piece> pieces_;
};

/// The `length` bytes at `offset` of a list, clipped to the list's end. A plain value.
struct ByteRange {
  [[nodiscard]] std::size_t size() const {
    return list == nullptr ? 0 : list->available(offset, length);
  }

  const ByteList* list = nullptr;
  std::size_t offset = 0;
  std::size_t length = 0;
};

/// Copies the start of `shared` to `destination`, and then overwrites the start of `shared` with
/// `source`. Either range may be empty. It is tuned for memory that another core used last, and
/// that only this core needs now.
void exchange_bytes(std::byte* shared, ByteRange source, ByteRange destination);

/// The size of the longest list.
std::size_t longest(std::span<const ByteList> lists);
std::size_t total_size(std::span<const ByteList> lists);

/// How many of `total` items part `index` of `parts` gets when the first ones take the remainder.
constexpr std::size_t share_of(std::size_t total, std::size_t parts, std::size_t index) {
  return total / parts + (index < total % parts ? 1 : 0);
}

}  // namespace roundel
