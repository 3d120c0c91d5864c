// Finds the operations that every member of a process set has submitted.
//
// Negotiation runs in rounds. Each member casts a ballot, the ballots are merged, and each member
// tallies the same total with the same state. So all reach the same verdicts in the same order, and
// no rank decides for the rest. An operation becomes ready in one of three ways:
//   named, cached    Each member sets the bit of its cache index in every ballot, until the bit
//                    survives the merge.
//   unnamed, cached  Each member lists the cache indices of its oldest unnamed operations, until
//                    every member's list is long enough to include it.
//   otherwise        Each member announces it once, by key and signature, and all remember the
//                    announcements until the last has come. If the signatures agree it is
//                    cached, though a full cache admits only a fraction of such operations.
// An announcement evicts its key from the cache, which makes the members that had set its bit
// announce it too. That is how a changed shape, or a disagreement, is detected.
//
// A member that calls join() takes part with no data in whatever the others submit, until all have
// joined. It first announces everything that it has pending. Meanwhile nobody uses the cache, and
// an operation is ready once every member has either announced it or joined.
#pragma once

#include <deque>
#include <memory>
#include <random>
#include <unordered_map>

#include "runtime/negotiation/ballot.hpp"
#include "runtime/negotiation/operation_cache.hpp"

namespace roundel {

/// The outcome of a tally for one operation: every member has submitted it, or has joined.
struct Verdict {
  std::shared_ptr<Proposal> proposal;
  /// Empty if all members sent the same signature; otherwise what each sent.
  RanksByValue disagreement;
  /// The members that have joined without submitting the operation. On those, `proposal` is a new
  /// one, with the key and signature that the others sent.
  RankSet absent{};
};

/// One member's side of the protocol. It does no I/O: its caller exchanges the ballots. One thread
/// at a time.
class Negotiator {
 public:
  /// `rank` is this member's global rank, which announcements carry for error messages.
  Negotiator(int rank, std::size_t group_size, std::size_t cache_capacity);

  /// Adds an operation that this rank has submitted. Call it only between rounds. A key must not be
  /// added again before its verdict, and nothing may be added between a join and the join's
  /// verdict.
  void add(std::shared_ptr<Proposal> proposal);

  [[nodiscard]] bool has_pending() const { return pending_ != 0; }
  /// Whether the next ballot would tell the others something new.
  [[nodiscard]] bool has_news() const { return news_ || !unannounced_.empty(); }

  /// Whether the members have agreed on such an operation before, and still have it in the cache.
  [[nodiscard]] bool knows(const Proposal& proposal) const {
    return cache_.find(proposal.cache_key()) != kNotCached;
  }

  /// The id under which a pending operation's data can ride with its vote.
  Piggyback::Id piggyback_id(Proposal& proposal) const;

  /// Fills in the parts of `ballot` that concern operations.
  void cast(Ballot& ballot);
  /// Appends to `verdicts` the operations that the merged ballot shows all members to have.
  void tally(const Ballot& total, std::vector<Verdict>& verdicts);
  /// The result of the last join to complete: the highest of the ranks that joined in its last
  /// round.
  [[nodiscard]] int last_to_join() const { return last_to_join_; }

 private:
  using ProposalPtr = std::shared_ptr<Proposal>;
  using ClaimIterator = decltype(Claims::by_key)::iterator;

  void tally_named(const Ballot& total, std::vector<Verdict>& verdicts);
  void tally_unnamed(const Ballot& total, std::vector<Verdict>& verdicts);
  void tally_announced(const Ballot& total, std::vector<Verdict>& verdicts);
  void tally_with_joined(const Ballot& total, std::vector<Verdict>& verdicts);
  /// Gives a verdict on an entry of `incomplete_` and removes the entry, if the operation is ready.
  /// Returns the next entry.
  ClaimIterator settle(ClaimIterator claimed, std::vector<Verdict>& verdicts);
  [[nodiscard]] bool bypasses_cache() const { return join_ || !joined_.empty(); }
  void announce_everything();
  void announce_unnamed(ProposalPtr proposal);
  void remember(const Proposal& proposal);
  void evict(CacheIndex index);
  ProposalPtr take_cached(CacheIndex index);

  RankSet self_;
  std::size_t group_size_;
  OperationCache cache_;
  std::minstd_rand admission_random_;  // unseeded, since members must draw alike
  Claims incomplete_;                  // announced by some members only

  // Each pending proposal is in exactly one of these.
  std::vector<ProposalPtr> by_index_;
  std::array<std::deque<ProposalPtr>, kMatchedKinds> unnamed_;
  std::deque<ProposalPtr> unannounced_;
  std::unordered_map<std::string_view, ProposalPtr> announced_;
  ProposalPtr join_;

  RankSet joined_;
  int last_to_join_ = -1;

  std::vector<std::uint64_t> bits_;  // which of by_index_ are set
  std::array<std::uint64_t, kMatchedKinds> unnamed_added_{};
  std::size_t pending_ = 0;
  bool news_ = false;
};

}  // namespace roundel
