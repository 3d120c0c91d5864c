// A piggyback is the data of one small allreduce or broadcast, carried by the ballot that votes for
// it. If every member's ballot carries the same operation, that operation ends with the round, and
// needs no second exchange. Otherwise the data is ignored, and the operation goes the usual way.
#pragma once

#include <vector>

#include "ops/tiered/hosts.hpp"
#include "runtime/base/wire.hpp"
#include "runtime/submission/request.hpp"

namespace roundel {

/// The piggyback of one member's ballot. One thread at a time.
///
/// It gives the very bits that the back end would, because a round takes the same way as a small
/// allreduce. It first collects the *terms* of its host's ranks, and reduces them in rank order.
/// Between hosts it carries a *partial total*, and each merge joins two halves of the tree in
/// ops/net/schedule.hpp. A host's other ranks then get the result from their leader.
///
/// A broadcast is carried as the maximum of bytes, to which all but the root contribute zeros.
class Piggyback {
 public:
  /// Names a cached operation in the same way on every member.
  struct Id {
    CacheIndex cache_index = kNotCached;
    std::uint64_t ordinal = 0;  // see Proposal

    bool operator==(const Id&) const = default;
  };

  Piggyback() = default;
  Piggyback(int rank, const tiered::Place& place)
      : rank_(rank), place_(place), terms_(place.local_size) {}

  /// Carries the request's data in the next round, if it is small and in host memory.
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
  /// Which consecutive hosts a partial total is of. One rank's term is of none.
  struct Coverage {
    std::size_t hosts = 0;
    std::size_t first = 0;  // for a term, the rank's local index
  };

  [[nodiscard]] bool can_carry(const Request& request) const;
  [[nodiscard]] Reduction reduction_of(const Operand& operand) const;
  [[nodiscard]] const std::byte* term_of(const Operand& operand) const;
  void append_terms(std::string& bytes) const;
  /// Reduces the host's terms of one operand, and moves on to those of the next.
  void reduce_terms(const Operand& operand, const Reduction& reduction, void* output);
  void begin_partial_total();
  void join(Coverage theirs, const std::byte* data);

  int rank_ = 0;
  tiered::Place place_;
  Id id_;
  const Request* request_ = nullptr;
  std::vector<const std::byte*> terms_;  // by local index, where the channel has them
  std::size_t missing_terms_ = 0;
  Coverage coverage_;
  std::string total_;
  std::string next_total_;
};

}  // namespace roundel
