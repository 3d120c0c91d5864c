#include "runtime/base/claims.hpp"

#include <fmt/format.h>

namespace roundel {
namespace {

constexpr std::size_t kMostDescribed = 16;

template <typename Map>
typename Map::mapped_type& entry(Map& map, std::string_view key) {
  const auto place = map.lower_bound(key);
  if (place != map.end() && place->first == key) return place->second;
  return map.try_emplace(place, std::string(key))->second;
}

}  // namespace

void Claims::add(std::string_view subject, std::string_view value, const RankSet& ranks) {
  entry(entry(subjects, subject), value).merge(ranks);
}

void Claims::encode(std::string& bytes) const {
  wire::put_number(bytes, subjects.size());
  for (const auto& [subject, variants] : subjects) {
    wire::put_text(bytes, subject);
    wire::put_number(bytes, variants.size());
    for (const auto& [value, ranks] : variants) {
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
  for (auto subjects_left = reader.number(); subjects_left > 0; --subjects_left) {
    Variants& variants = entry(subjects, reader.text());
    for (auto variants_left = reader.number(); variants_left > 0; --variants_left) {
      RankSet& ranks = entry(variants, reader.text());
      ranks.merge(RankSet::decode(reader));
    }
  }
}

std::string describe(const Variants& variants, std::string_view singular_verb,
                     std::string_view plural_verb) {
  std::map<int, std::string> by_rank;
  for (const auto& [value, ranks] : variants) {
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
