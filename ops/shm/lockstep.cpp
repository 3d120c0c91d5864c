#include "ops/shm/lockstep.hpp"

namespace roundel::shm {
namespace {

std::size_t slice_for(std::size_t group_size, std::size_t chunk) {
  return std::max<std::size_t>(chunk / group_size / kCacheLine, 1) * kCacheLine;
}

}  // namespace

std::size_t Lockstep::bytes_for(std::size_t group_size, std::size_t chunk) {
  return group_size * kRingSize * (sizeof(Flag) + slice_for(group_size, chunk) * group_size);
}

Lockstep::Lockstep(std::shared_ptr<Segment> segment, std::size_t group_rank,
                   std::vector<Doorbell*> bells, std::size_t chunk)
    : segment_(std::move(segment)),
      group_rank_(group_rank),
      bells_(std::move(bells)),
      slice_(slice_for(group_size(), chunk)),
      flags_(reinterpret_cast<Flag*>(segment_->data())),
      buffers_(segment_->data() + group_size() * kRingSize * sizeof(Flag)) {}

void Lockstep::wake_others() const {
  for (std::size_t other = 0; other < group_size(); ++other) {
    if (other != group_rank_) bells_[other]->ring();
  }
}

}  // namespace roundel::shm
