// The back end for ranks that share no memory.
#pragma once

#include <map>

#include "ops/backend.hpp"
#include "ops/net/slice_pipeline.hpp"

namespace roundel::net {

/// Collectives over point-to-point messages. Most follow the tree of schedule.hpp.
/// Backend's threading rule applies. allreduce() and reducescatter() may convert between types.
class NetBackend final : public Backend {
 public:
  /// About `chunk` bytes are in flight in each direction at a time.
  NetBackend(Peers peers, std::size_t chunk);

  Task allreduce(Reduction reduction, const ByteList& input, const ByteList& output) override;
  Task reducescatter(Reduction reduction, Blocks blocks, const ByteList& output) override;
  Task broadcast(const ByteList& data, std::size_t root) override;
  Task allgather(const ByteList& input, Blocks blocks) override;
  Task alltoall(std::span<const ByteList> outgoing, std::span<const ByteList> incoming) override;

 private:
  const Schedule& schedule_for(Collective collective, std::size_t halvings);
  /// Slice number `index` of every block, in the order of the parts. `starts` gets their positions.
  ByteList slice_of_blocks(Blocks blocks, std::size_t index, std::size_t slices,
                           std::size_t element, std::vector<std::size_t>& starts);

  Peers peers_;
  std::size_t me_;
  std::size_t members_;
  std::size_t chunk_;
  std::map<std::pair<Collective, std::size_t>, Schedule> schedules_;
  std::vector<std::size_t> owners_;  // by part, once they have been needed
  SlicePipeline pipeline_;
  ListTransfers direct_;
};

}  // namespace roundel::net
