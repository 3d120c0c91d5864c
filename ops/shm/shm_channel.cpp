#include "ops/shm/shm_channel.hpp"

namespace roundel::shm {

ShmChannel::ShmChannel(std::shared_ptr<Lockstep> lockstep)
    : lockstep_(std::move(lockstep)), messages_(lockstep_->group_size()) {}

Task ShmChannel::share(Mergeable& value, bool contributes) {
  const std::size_t me = lockstep_->group_rank();
  const std::size_t chunk = lockstep_->chunk();
  for (std::string& message : messages_) message.clear();
  std::string& own = messages_[me];
  if (contributes) value.encode(own);

  const auto buffer_for = [this](std::size_t size, std::size_t group_rank, std::size_t turns_ago) {
    return reinterpret_cast<char*>(lockstep_->buffer_for(size, group_rank, turns_ago));
  };
  const auto length_of = [this](std::size_t other) { return lockstep_->payload(other, 1).length; };
  std::size_t end = own.size();
  for (std::size_t offset = 0; offset == 0 || offset < end; offset += chunk) {
    lockstep_->payload(me, 0).length = own.size();
    if (offset < own.size()) own.copy(buffer_for(own.size(), me, 0), chunk, offset);
    co_await lockstep_->advance_and_wake();
    for (std::size_t other = 0; other < messages_.size(); ++other) {
      if (other != me) end = std::max<std::size_t>(end, length_of(other));
    }
    for (std::size_t other = 0; other < messages_.size(); ++other) {
      if (other == me || length_of(other) <= offset) continue;
      const std::size_t length = length_of(other);
      const std::string_view part(buffer_for(length, other, 1), std::min(chunk, length - offset));
      // Values that take a single phase are merged where they lie.
      if (end <= chunk) {
        value.merge(part);
      } else {
        messages_[other].append(part);
      }
    }
  }
  for (std::size_t other = 0; other < messages_.size(); ++other) {
    if (other != me && !messages_[other].empty()) value.merge(messages_[other]);
  }
}

}  // namespace roundel::shm
