// The collectives that follow a schedule, among one rank of each host.
#pragma once

#include <map>

#include "ops/net/slice_pipeline.hpp"

namespace roundel::net {

/// Plans a collective among two ranks or more. Each call means what Backend's of that name does,
/// and returns the pipeline that will carry it out. So a rank can run several rails side by side.
/// One collective at a time; Transport's threading rule applies.
class Rail {
 public:
  using Lists = std::vector<ByteList>;

  /// About `chunk` bytes are in flight in each direction at a time.
  Rail(Peers peers, std::size_t chunk);
  Rail(const Rail&) = delete;
  Rail& operator=(const Rail&) = delete;

  [[nodiscard]] const Peers& peers() const { return peers_; }

  SlicePipeline* allreduce(Reduction reduction, ByteList input, ByteList output);
  SlicePipeline* reducescatter(Reduction reduction, Lists blocks, ByteList output);
  SlicePipeline* broadcast(ByteList data, std::size_t root);
  SlicePipeline* allgather(ByteList input, Lists blocks);

 private:
  const Schedule& schedule_for(Collective collective, const Algorithm& how);
  /// Slice number `index` of every block, in the order of the parts. `starts` gets their positions.
  ByteList slice_of_blocks(const Lists& blocks, std::size_t index, std::size_t slices,
                           std::size_t element, std::vector<std::size_t>& starts);

  Peers peers_;
  std::size_t me_;
  std::size_t members_;
  std::size_t chunk_;
  std::map<std::tuple<Collective, std::size_t, bool>, Schedule> schedules_;
  Schedule from_root_;               // of the broadcast under way
  std::vector<std::size_t> owners_;  // by part, once they have been needed
  SlicePipeline pipeline_{peers_};
};

}  // namespace roundel::net
