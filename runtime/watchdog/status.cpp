#include "runtime/watchdog/status.hpp"

namespace roundel::watchdog {

std::vector<SharedRanks> Status::needed() const {
  std::vector<SharedRanks> sets = partners;
  for (const auto& [id, ranks] : members) sets.push_back(ranks);
  return sets;
}

void Status::encode(std::string& bytes) const {
  const auto put = [&](auto... numbers) {
    (wire::put_number(bytes, static_cast<std::uint64_t>(numbers)), ...);
  };
  put(pending.size());
  for (const PendingOperation& operation : pending) {
    put(operation.set, operation.kind, operation.is_named, operation.is_repeat,
        operation.is_awaited, operation.age.count());
    for (const std::string* text :
         {&operation.title, &operation.call_site.line, &operation.call_site.guard}) {
      wire::put_text(bytes, *text);
    }
    SetCatalog::encode(operation.partners, bytes);
    if (is_point_to_point(operation.kind)) put(operation.tag);
  }
  put(members.size());
  for (const auto& [set, ranks] : members) {
    put(set);
    SetCatalog::encode(ranks, bytes);
  }
  put(unlisted, is_blocked, activity, quiet_for.count(), stalled_for.count(), has_join, uses_gpu);
  put(partners.size());
  for (const SharedRanks& ranks : partners) SetCatalog::encode(ranks, bytes);
}

Status Status::decode(wire::Reader& reader, const SetCatalog& catalog,
                      std::vector<SharedRanks::Key>& unknown) {
  const auto take = [&]<typename... Number>(Number&... numbers) {
    ((numbers = reader.number<Number>()), ...);
  };
  Status status;
  for (auto left = reader.number(); left > 0; --left) {
    PendingOperation& operation = status.pending.emplace_back();
    take(operation.set, operation.kind, operation.is_named, operation.is_repeat,
         operation.is_awaited, operation.age);
    for (std::string* text :
         {&operation.title, &operation.call_site.line, &operation.call_site.guard})
      *text = reader.text();
    operation.partners = catalog.decode(reader, unknown);
    if (is_point_to_point(operation.kind)) take(operation.tag);
  }
  for (auto left = reader.number(); left > 0; --left) {
    const int set = reader.number<int>();
    status.members[set] = catalog.decode(reader, unknown);
  }
  take(status.unlisted, status.is_blocked, status.activity, status.quiet_for, status.stalled_for,
       status.has_join, status.uses_gpu);
  status.partners.resize(reader.number());
  for (SharedRanks& ranks : status.partners) ranks = catalog.decode(reader, unknown);
  return status;
}

}  // namespace roundel::watchdog
