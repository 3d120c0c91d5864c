// A piggyback is the data of one small allreduce, carried by the ballot that votes for it. If every
// member's ballot carries the same operation, that operation ends with the round, and needs no
// second exchange. Otherwise the data is ignored, and the operation goes the usual way.
#pragma once

#include <vector>

#include "runtime/base/wire.hpp"
#include "runtime/submission/request.hpp"

namespace roundel {

/// The piggyback of one member's ballot. One thread at a time.
///
/// On a direct channel it collects every member's data, and reduces that in rank order, as the back
/// end would. Any other channel merges in an order of its own, and some values twice. There it
/// carries only minima and maxima of integers, on which neither has any effect.
class Piggyback {
 public:
  /// Names a cached operation in the same way on every member.
  struct Id {
    CacheIndex cache_index = kNotCached;
    std::uint64_t ordinal = 0;  // see Proposal

    bool operator==(const Id&) const = default;
  };

  Piggyback() = default;
  /// `is_direct` is what the group's ControlChannel says of itself.
  Piggyback(std::size_t group_rank, std::size_t group_size, bool is_direct)
      : group_rank_(group_rank), group_size_(group_size), is_direct_(is_direct) {}

  /// Carries the request's data in the next round, if it is a small allreduce in host memory.
  void load(Id id, const Request& request);
  void clear() { id_ = {}; }
  /// After a round: whether every member has carried the same operation.
  [[nodiscard]] bool is_loaded() const { return id_.cache_index != kNotCached; }
  /// Writes the result to the request's outputs. It needs is_loaded(), and must come before the
  /// group's next round or collective.
  void deliver();

  void encode(std::string& bytes) const;
  void merge(wire::Reader& reader);

 private:
  [[nodiscard]] bool can_carry(const Request& request) const;
  void reduce(const Operand& operand, std::span<const std::byte* const> sources,
              std::byte* output) const;

  std::size_t group_rank_ = 0;
  std::size_t group_size_ = 1;
  bool is_direct_ = false;
  Id id_;
  const Request* request_ = nullptr;
  std::vector<const std::byte*> sources_;  // on a direct channel: each member's data
  std::string total_;                      // on any other: the result so far
};

}  // namespace roundel
