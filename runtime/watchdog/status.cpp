#include "runtime/watchdog/status.hpp"

namespace roundel::watchdog {

RankSet Status::needed() const {
  RankSet ranks = partners;
  for (const auto& [set, of_set] : members) ranks.merge(of_set);
  return ranks;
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
    operation.partners.encode(bytes);
  }
  put(members.size());
  for (const auto& [set, ranks] : members) {
    put(set);
    ranks.encode(bytes);
  }
  put(unlisted, is_blocked, activity, quiet_for.count(), stalled_for.count(), has_join);
  partners.encode(bytes);
}

Status Status::decode(wire::Reader& reader) {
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
    operation.partners = RankSet::decode(reader);
  }
  for (auto left = reader.number(); left > 0; --left) {
    const int set = reader.number<int>();
    status.members[set] = RankSet::decode(reader);
  }
  take(status.unlisted, status.is_blocked, status.activity, status.quiet_for, status.stalled_for,
       status.has_join);
  status.partners = RankSet::decode(reader);
  return status;
}

}  // namespace roundel::watchdog
