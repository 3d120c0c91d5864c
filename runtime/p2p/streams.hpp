// Chooses the byte stream to each peer: shared memory where there is some, and otherwise the
// transport.
#pragma once

#include <map>

#include "ops/net/oob_stream.hpp"
#include "runtime/startup/rank_context.hpp"

namespace roundel::p2p {

/// Makes a rank's streams, and feeds those that go over the transport. It needs the engine's
/// progress lock, and the streams must outlive its last call.
class Streams {
 public:
  explicit Streams(const RankContext& context) : context_(&context) {}

  /// Whether the stream to `peer` is in memory. Any other rings no doorbell, and has to be polled.
  [[nodiscard]] bool is_in_memory(int peer) const;
  /// What carries the stream to `peer`, in words, for the timeline.
  [[nodiscard]] std::string_view path_to(int peer) const;
  /// Call it once for each peer.
  std::unique_ptr<ByteStream> connect(int peer);
  /// Hands the transport's new messages to their streams. It first calls `meet` with each sender,
  /// which must connect() to one that is new.
  void receive(const std::function<void(int)>& meet);
  /// Closes every stream, except those to the ranks in `gone`, which no longer read messages.
  void close(const RankSet& gone);

 private:
  const RankContext* context_;
  std::map<int, net::OobStream*> over_transport_;
  // A rank that has no shared memory needs a ring for what it sends to itself.
  Buffer own_ring_;
  shm::Doorbell unheard_bell_;
};

}  // namespace roundel::p2p
