#include "runtime/watchdog/set_catalog.hpp"

namespace roundel::watchdog {
namespace {

constexpr std::size_t kMostRunsSentInFull = 16;

/// How a set is sent.
enum class SetForm : std::uint8_t { kEmpty, kInFull, kByKey };

SetForm form_for(const SharedRanks& ranks) {
  if (ranks->empty()) return SetForm::kEmpty;
  return ranks->run_count() <= kMostRunsSentInFull ? SetForm::kInFull : SetForm::kByKey;
}

}  // namespace

void SetCatalog::encode(const SharedRanks& ranks, std::string& bytes) {
  const SetForm form = form_for(ranks);
  wire::put_raw(bytes, form);
  if (form == SetForm::kInFull) ranks->encode(bytes);
  if (form == SetForm::kByKey) wire::put_raw(bytes, ranks.key());
}

SharedRanks SetCatalog::decode(wire::Reader& reader, std::vector<SharedRanks::Key>& unknown) const {
  const auto form = reader.raw<SetForm>();
  if (form == SetForm::kEmpty) return {};
  if (form == SetForm::kInFull) return SharedRanks(RankSet::decode(reader));
  const auto key = reader.raw<SharedRanks::Key>();
  if (const auto known = sets_.find(key); known != sets_.end()) return known->second;
  unknown.push_back(key);
  return {};
}

void SetCatalog::add(const SharedRanks& ranks) {
  if (form_for(ranks) == SetForm::kByKey) sets_.emplace(ranks.key(), ranks);
}

}  // namespace roundel::watchdog
