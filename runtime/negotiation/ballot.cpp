#include "runtime/negotiation/ballot.hpp"

#include <algorithm>
#include <functional>

namespace roundel {

namespace {

// A ballot starts with a bit for each part that it has, so the usual one takes only a few bytes.
// Those of the unnamed operations' kinds follow these two.
constexpr std::uint64_t kHasNamed = 1;
constexpr std::uint64_t kHasRareParts = 2;

constexpr std::uint64_t has_unnamed(std::size_t kind) { return std::uint64_t{4} << kind; }

constexpr std::uint64_t kHasLaunchTime = has_unnamed(kMatchedKinds);

template <typename T>
void put_list(std::string& bytes, const std::vector<T>& numbers) {
  if (numbers.empty()) return;
  wire::put_number(bytes, numbers.size());
  for (const T number : numbers) wire::put_number(bytes, number);
}

/// Cuts `ours` to the length of their list, which is empty unless `is_sent`, and combines the rest.
template <typename T, typename Combiner>
void merge_prefix(std::vector<T>& ours, bool is_sent, wire::Reader& reader, Combiner combine) {
  if (!is_sent) return ours.clear();
  const auto count = reader.number<std::size_t>();
  ours.resize(std::min(ours.size(), count));
  for (std::size_t i = 0; i < count; ++i) {
    const auto theirs = reader.number<T>();
    if (i < ours.size()) ours[i] = combine(ours[i], theirs);
  }
}

}  // namespace

void Ballot::encode(std::string& bytes) const {
  const bool has_rare_parts = !announced.by_key.empty() || !joining.empty() || !leaving.empty() ||
                              wait_state != WaitState::kRunning || can_defer;
  std::uint64_t parts = (named.empty() ? 0 : kHasNamed) | (has_rare_parts ? kHasRareParts : 0);
  for (std::size_t kind = 0; kind < unnamed.size(); ++kind) {
    if (!unnamed[kind].empty()) parts |= has_unnamed(kind);
  }
  wire::put_number(bytes, parts | (launch_time == 0 ? 0 : kHasLaunchTime));
  if (launch_time != 0) wire::put_number(bytes, launch_time);
  put_list(bytes, named);
  for (const std::vector<CacheIndex>& indices : unnamed) put_list(bytes, indices);
  piggyback.encode(bytes);
  if (!has_rare_parts) return;
  announced.encode(bytes);
  joining.encode(bytes);
  leaving.encode(bytes);
  wire::put_raw(bytes, departure);
  if (departure == Departure::kFailure) wire::put_text(bytes, failure);
  wire::put_raw(bytes, wait_state);
  wire::put_raw(bytes, can_defer);
}

void Ballot::merge(std::string_view encoded) {
  wire::Reader reader(encoded);
  const std::uint64_t parts = reader.number();
  const std::uint64_t their_time = (parts & kHasLaunchTime) == 0 ? 0 : reader.number();
  launch_time = launch_time == 0 || their_time == 0 ? 0 : std::max(launch_time, their_time);
  merge_prefix(named, (parts & kHasNamed) != 0, reader, std::bit_and<>());
  while (!named.empty() && named.back() == 0) named.pop_back();
  for (std::size_t kind = 0; kind < unnamed.size(); ++kind) {
    merge_prefix(
        unnamed[kind], (parts & has_unnamed(kind)) != 0, reader,
        [](CacheIndex ours, CacheIndex theirs) { return ours == theirs ? ours : kNotCached; });
  }
  piggyback.merge(reader);
  if ((parts & kHasRareParts) == 0) {
    wait_state = WaitState::kRunning;
    return;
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
}

bool Ballot::is_quiet() const {
  return named.empty() && announced.by_key.empty() && joining.empty() &&
         std::all_of(unnamed.begin(), unnamed.end(),
                     [](const std::vector<CacheIndex>& indices) { return indices.empty(); });
}

}  // namespace roundel
