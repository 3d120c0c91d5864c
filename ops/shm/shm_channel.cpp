#include "ops/shm/shm_channel.hpp"

namespace roundel::shm {

ShmChannel::ShmChannel(std::shared_ptr<Lockstep> lockstep)
    : lockstep_(std::move(lockstep)), messages_(lockstep_->members()) {}

Task ShmChannel::share(Mergeable& value, bool speaking) {
  const std::size_t me = lockstep_->member();
  const std::size_t chunk = lockstep_->chunk();
  for (std::string& message : messages_) message.clear();
  std::string& own = messages_[me];
  if (speaking) value.encode(own);

  std::size_t end = own.size();
  for (std::size_t offset = 0; offset == 0 || offset < end; offset += chunk) {
    const Lockstep::Slot own_slot = lockstep_->own_slot();
    *own_slot.length = own.size();
    if (offset < own.size()) own.copy(reinterpret_cast<char*>(own_slot.data), chunk, offset);
    co_await lockstep_->advance_and_summon();
    for (std::size_t other = 0; other < messages_.size(); ++other) {
      const Lockstep::Slot slot = lockstep_->slot(other, 1);
      const std::size_t length = *slot.length;
      if (other == me || length <= offset) continue;
      messages_[other].append(reinterpret_cast<char*>(slot.data), std::min(chunk, length - offset));
      end = std::max(end, length);
    }
  }
  for (std::size_t other = 0; other < messages_.size(); ++other) {
    if (other != me && !messages_[other].empty()) value.merge(messages_[other]);
  }
}

}  // namespace roundel::shm
