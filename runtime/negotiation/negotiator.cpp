#include "runtime/negotiation/negotiator.hpp"

#include <bit>
#include <utility>

namespace roundel {
namespace {

// These bound a ballot, and the time that a round takes, however much is pending.
constexpr std::size_t kMostUnnamed = 256;
constexpr std::size_t kMostAnnounced = 1024;

// A full cache admits one miss in this many. Otherwise a loop over more operations than the cache
// holds would evict each one before its next use.
constexpr unsigned kMissesPerReplacement = 16;

constexpr std::size_t kWordBits = 64;
constexpr std::uint64_t bit_of(CacheIndex index) { return std::uint64_t{1} << (index % kWordBits); }

}  // namespace

Negotiator::Negotiator(int rank, std::size_t group_size, std::size_t cache_capacity)
    : self_(rank), group_size_(group_size), cache_(cache_capacity) {}

void Negotiator::add(std::shared_ptr<Proposal> proposal) {
  ++pending_;
  news_ = true;
  if (proposal->kind == Kind::kJoin) {
    join_ = std::move(proposal);
    announce_everything();
    return;
  }
  if (proposal->key.empty()) {
    const auto kind = static_cast<std::size_t>(proposal->kind);
    proposal->ordinal = ++unnamed_added_[kind];
    if (bypasses_cache()) return announce_unnamed(std::move(proposal));
    unnamed_[kind].push_back(std::move(proposal));
    return;
  }
  const CacheIndex index = bypasses_cache() ? kNotCached : cache_.match(*proposal);
  if (index == kNotCached) {
    unannounced_.push_back(std::move(proposal));
    return;
  }
  if (index >= by_index_.size()) by_index_.resize(index + 1);
  if (index / kWordBits >= bits_.size()) bits_.resize(index / kWordBits + 1);
  by_index_[index] = std::move(proposal);
  bits_[index / kWordBits] |= bit_of(index);
}

Piggyback::Id Negotiator::piggyback_id(Proposal& proposal) const {
  return {bypasses_cache() ? kNotCached : cache_.match(proposal), proposal.ordinal};
}

void Negotiator::cast(Ballot& ballot) {
  news_ = false;
  while (!bits_.empty() && bits_.back() == 0) bits_.pop_back();
  ballot.named = bits_;

  for (std::size_t kind = 0; kind < unnamed_.size(); ++kind) {
    ballot.unnamed[kind].clear();
    for (const ProposalPtr& proposal : unnamed_[kind]) {
      if (ballot.unnamed[kind].size() == kMostUnnamed) break;
      ballot.unnamed[kind].push_back(cache_.match(*proposal));
    }
  }

  ballot.announced.by_key.clear();
  while (!unannounced_.empty() && ballot.announced.by_key.size() < kMostAnnounced) {
    const ProposalPtr proposal = std::move(unannounced_.front());
    unannounced_.pop_front();
    ballot.announced.add(proposal->key, proposal->signature, self_);
    announced_.emplace(proposal->key, proposal);
  }
  const bool joins_now = join_ && unannounced_.empty() && !joined_.contains(self_.lowest());
  ballot.joining = joins_now ? self_ : RankSet();
}

void Negotiator::tally(const Ballot& total, std::vector<Verdict>& verdicts) {
  const std::size_t before = verdicts.size();
  // Announcements come last, because they change what the cache indices mean.
  tally_named(total, verdicts);
  tally_unnamed(total, verdicts);
  pending_ -= verdicts.size() - before;
  if (joined_.empty() && total.joining.empty()) {
    tally_announced(total, verdicts);
  } else {
    tally_with_joined(total, verdicts);
  }
}

void Negotiator::tally_named(const Ballot& total, std::vector<Verdict>& verdicts) {
  for (std::size_t word_index = 0; word_index < total.named.size(); ++word_index) {
    for (std::uint64_t word = total.named[word_index]; word != 0; word &= word - 1) {
      const auto index = static_cast<CacheIndex>(word_index * kWordBits +
                                                 static_cast<std::size_t>(std::countr_zero(word)));
      cache_.touch(index);
      verdicts.push_back({take_cached(index), {}});
    }
  }
}

void Negotiator::tally_unnamed(const Ballot& total, std::vector<Verdict>& verdicts) {
  for (std::size_t kind = 0; kind < unnamed_.size(); ++kind) {
    std::deque<ProposalPtr>& queue = unnamed_[kind];
    for (const CacheIndex index : total.unnamed[kind]) {
      ProposalPtr proposal = std::move(queue.front());
      queue.pop_front();
      if (index == kNotCached) {
        announce_unnamed(std::move(proposal));
      } else {
        cache_.touch(index);
        verdicts.push_back({std::move(proposal), {}});
      }
    }
    if (total.unnamed[kind].size() == kMostUnnamed && !queue.empty()) news_ = true;
  }
}

void Negotiator::tally_announced(const Ballot& total, std::vector<Verdict>& verdicts) {
  for (const auto& [key, signatures] : total.announced.by_key) {
    evict(cache_.find(key));
    for (const auto& [signature, ranks] : signatures) incomplete_.add(key, signature, ranks);
    settle(incomplete_.by_key.find(key), verdicts);
  }
}

void Negotiator::tally_with_joined(const Ballot& total, std::vector<Verdict>& verdicts) {
  if (joined_.empty()) announce_everything();
  joined_.merge(total.joining);
  tally_announced(total, verdicts);
  if (total.joining.empty()) return;
  auto& by_key = incomplete_.by_key;
  for (auto next = by_key.begin(); next != by_key.end();) next = settle(next, verdicts);
  if (joined_.size() < group_size_) return;

  // All have joined, so nothing is pending. The members have made different numbers of unnamed
  // calls, so the numbering starts again.
  unnamed_added_ = {};
  joined_ = {};
  last_to_join_ = total.joining.highest();
  verdicts.push_back({std::move(join_), {}});
  --pending_;
}

Negotiator::ClaimIterator Negotiator::settle(ClaimIterator claimed,
                                             std::vector<Verdict>& verdicts) {
  auto& [key, signatures] = *claimed;
  RankSet absent = joined_;
  std::size_t announcers = 0;
  for (const auto& [signature, ranks] : signatures) {
    announcers += ranks.size();
    absent = absent.without(ranks);
  }
  if (announcers + absent.size() < group_size_) return std::next(claimed);

  Verdict verdict{nullptr, {}, std::move(absent)};
  if (auto own = announced_.extract(key)) {
    verdict.proposal = std::move(own.mapped());
    --pending_;
  } else {
    const std::string& signature = signatures.begin()->first;
    verdict.proposal =
        std::make_shared<Proposal>(Proposal{static_cast<Kind>(signature.front()), key, signature});
  }
  if (signatures.size() > 1) {
    verdict.disagreement = std::move(signatures);
  } else if (joined_.empty()) {
    remember(*verdict.proposal);
  }
  verdicts.push_back(std::move(verdict));
  return incomplete_.by_key.erase(claimed);
}

void Negotiator::announce_everything() {
  for (CacheIndex index = 0; index < by_index_.size(); ++index) {
    if (by_index_[index]) unannounced_.push_back(take_cached(index));
  }
  for (std::deque<ProposalPtr>& queue : unnamed_) {
    for (ProposalPtr& proposal : queue) announce_unnamed(std::move(proposal));
    queue.clear();
  }
}

void Negotiator::announce_unnamed(ProposalPtr proposal) {
  proposal->key = proposal->title();
  unannounced_.push_back(std::move(proposal));
}

void Negotiator::remember(const Proposal& proposal) {
  if (knows(proposal)) return;
  const CacheIndex victim = cache_.victim();
  if (victim != kNotCached && admission_random_() % kMissesPerReplacement != 0) return;
  evict(victim);
  cache_.insert(proposal.cache_key(), proposal.signature);
}

void Negotiator::evict(CacheIndex index) {
  if (index == kNotCached) return;
  cache_.erase(index);
  if (index < by_index_.size() && by_index_[index]) unannounced_.push_back(take_cached(index));
}

Negotiator::ProposalPtr Negotiator::take_cached(CacheIndex index) {
  bits_[index / kWordBits] &= ~bit_of(index);
  return std::move(by_index_[index]);
}

}  // namespace roundel
