#include "runtime/negotiation/ballot.hpp"

#include <algorithm>
#include <functional>

namespace roundel {

void Ballot::encode(std::string& bytes) const {
  wire::put_number(bytes, named.size());
  for (const std::uint64_t word : named) wire::put_number(bytes, word);
  for (const std::vector<CacheIndex>& indices : unnamed) {
    wire::put_number(bytes, indices.size());
    for (const CacheIndex index : indices) wire::put_number(bytes, index);
  }
  announced.encode(bytes);
  joining.encode(bytes);
  leaving.encode(bytes);
  wire::put_raw(bytes, departure);
  if (departure == Departure::kFailure) wire::put_text(bytes, failure);
  wire::put_raw(bytes, wait_state);
  wire::put_raw(bytes, can_defer);
  piggyback.encode(bytes);
}

void Ballot::merge(std::string_view encoded) {
  wire::Reader reader(encoded);
  const auto merge_prefix = [&reader]<typename T>(std::vector<T>& ours, auto combine) {
    const auto count = reader.number<std::size_t>();
    ours.resize(std::min(ours.size(), count));
    for (std::size_t i = 0; i < count; ++i) {
      const auto theirs = reader.number<T>();
      if (i < ours.size()) ours[i] = combine(ours[i], theirs);
    }
  };
  merge_prefix(named, std::bit_and<>());
  while (!named.empty() && named.back() == 0) named.pop_back();
  for (std::vector<CacheIndex>& indices : unnamed) {
    merge_prefix(indices, [](CacheIndex ours, CacheIndex theirs) {
      return ours == theirs ? ours : kNotCached;
    });
  }
  announced.merge(reader);
  joining.merge(RankSet::decode(reader));
  leaving.merge(RankSet::decode(reader));
  const auto their_departure = reader.raw<Departure>();
  departure = std::max(departure, their_departure);
  if (their_departure == Departure::kFailure) {
    failure = std::max(failure, std::string(reader.text()));
  }
  wait_state = std::min(wait_state, reader.raw<WaitState>());
  can_defer = reader.raw<bool>() || can_defer;
  piggyback.merge(reader);
}

bool Ballot::is_quiet() const {
  return named.empty() && announced.by_key.empty() && joining.empty() &&
         std::all_of(unnamed.begin(), unnamed.end(),
                     [](const std::vector<CacheIndex>& indices) { return indices.empty(); });
}

}  // namespace roundel
