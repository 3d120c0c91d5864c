#include "runtime/base/claims.hpp"

#include <fmt/format.h>

namespace roundel {
namespace {

constexpr std::size_t kMostDescribed = 16;

template <typename Map>
typename Map::mapped_type& entry(Map& map, std::string_view key) {
  const auto position = map.lower_bound(key);
  if (position != map.end() && position->first == key) return position->second;
  return map.try_emplace(position, std::string(key))->second;
}

}  // namespace

void Claims::add(std::string_view key, std::string_view value, const RankSet& ranks) {
  entry(entry(by_key, key), value).merge(ranks);
}

void Claims::encode(std::string& bytes) const {
  wire::put_number(bytes, by_key.size());
  for (const auto& [key, values] : by_key) {
    wire::put_text(bytes, key);
    wire::put_number(bytes, values.size());
    for (const auto& [value, ranks] : values) {
      wire::put_text(bytes, value);
      ranks.encode(bytes);
    }
  }
}

void Claims::merge(std::string_view encoded) {
  wire::Reader reader(encoded);
  merge(reader);
}

void Claims::merge(wire::Reader& reader) {
  for (auto keys_left = reader.number(); keys_left > 0; --keys_left) {
    RanksByValue& values = entry(by_key, reader.text());
    for (auto values_left = reader.number(); values_left > 0; --values_left) {
      RankSet& ranks = entry(values, reader.text());
      ranks.merge(RankSet::decode(reader));
    }
  }
}

std::string describe(const RanksByValue& values, std::string_view singular_verb,
                     std::string_view plural_verb) {
  std::map<int, std::string> by_rank;
  for (const auto& [value, ranks] : values) {
    by_rank[ranks.lowest()] = fmt::format("{} {} {}", ranks.describe(),
                                          ranks.size() == 1 ? singular_verb : plural_verb, value);
  }
  std::string text;
  std::size_t described = 0;
  for (const auto& [rank, part] : by_rank) {
    if (described == kMostDescribed) {
      return fmt::format("{}; and {} more variants", text, by_rank.size() - described);
    }
    text += (described++ == 0 ? "" : "; ") + part;
  }
  return text;
}

}  // namespace roundel
