#include "runtime/p2p/streams.hpp"

namespace roundel::p2p {

bool Streams::is_in_memory(int peer) const {
  return peer == context_->placement.rank || (context_->rings && context_->local_rank_of(peer));
}

std::string_view Streams::path_to(int peer) const {
  return is_in_memory(peer) ? "shared memory" : context_->transport->name();
}

std::unique_ptr<ByteStream> Streams::connect(int peer) {
  const std::optional<std::size_t> local = context_->local_rank_of(peer);
  if (local && context_->rings && context_->liveness_table) {
    return context_->rings->connect(*local, context_->liveness_table->bell(*local));
  }
  if (peer == context_->placement.rank) {
    const std::size_t size = shm::RingTable::bytes_for(1);
    std::fill_n(own_ring_.reserve(size), size, std::byte{0});
    return shm::RingTable(own_ring_.data(), 1, 0).connect(0, unheard_bell_);
  }
  auto stream = std::make_unique<net::OobStream>(*context_->transport, peer,
                                                 context_->settings.mpi_chunk_size);
  over_transport_[peer] = stream.get();
  return stream;
}

void Streams::receive(const std::function<void(int)>& meet) {
  while (auto message = context_->transport->receive_oob(net::OobStream::kQueue)) {
    meet(message->peer);
    over_transport_.at(message->peer)->deliver(std::move(message->text));
  }
}

void Streams::close(const RankSet& gone) {
  if (context_->rings) context_->rings->close();
  for (const auto& [peer, stream] : std::exchange(over_transport_, {})) {
    if (!gone.contains(peer)) stream->close();
  }
}

}  // namespace roundel::p2p
