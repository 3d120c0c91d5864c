#include "ops/shm/lockstep.hpp"

namespace roundel::shm {
namespace {

std::size_t slice_for(std::size_t members, std::size_t chunk) {
  return std::max<std::size_t>(chunk / members / kCacheLine, 1) * kCacheLine;
}

}  // namespace

std::size_t Lockstep::bytes_for(std::size_t members, std::size_t chunk) {
  return members * kSlots * (sizeof(Stamp) + slice_for(members, chunk) * members);
}

Lockstep::Lockstep(std::shared_ptr<Segment> segment, std::size_t member,
                   std::vector<Doorbell*> bells, std::size_t chunk)
    : segment_(std::move(segment)),
      member_(member),
      bells_(std::move(bells)),
      slice_(slice_for(members(), chunk)),
      stamps_(reinterpret_cast<Stamp*>(segment_->data())),
      slots_(segment_->data() + members() * kSlots * sizeof(Stamp)) {}

void Lockstep::ring_others() const {
  for (std::size_t other = 0; other < members(); ++other) {
    if (other != member_) bells_[other]->ring();
  }
}

}  // namespace roundel::shm
