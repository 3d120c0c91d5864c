#include "runtime/p2p/endpoint.hpp"

#include <fmt/format.h>

#include <utility>

#include "ops/cpu/strided_copy.hpp"
#include "runtime/negotiation/signature.hpp"

namespace roundel::p2p {
namespace {

// How many ticks pass between a peer's departure and the failure of the operations that need it. If
// the peer has closed its stream, the delay lets its reason arrive, such as a deadlock that it has
// found. If the departure is known only from a round of negotiation, the peer's last frames may
// still be on their way, so the delay is longer.
constexpr int kTicksAfterEnd = 2;
constexpr int kTicksAfterReport = 20;

const Operand& operand_of(const Operation& operation) { return operation.request.operands.front(); }

Frame frame_for(Frame::Type type, const Operation& operation, std::uint64_t id) {
  const Operand& operand = operand_of(operation);
  return {.type = type,
          .dtype = operand.input.dtype,
          .is_on_gpu = static_cast<std::uint16_t>(operand.device != kHost),
          .id = id,
          .tag = operation.request.tag,
          .size = bytes_of(operand.input)};
}

/// Why a receive cannot take a send, or nothing if it can.
std::string mismatch_of(const Frame& sent, int sender, const Frame& wanted, int receiver) {
  const bool is_on_same_side = sent.is_on_gpu == wanted.is_on_gpu;
  if (is_on_same_side && sent.dtype == wanted.dtype && sent.size == wanted.size) {
    if (sent.is_on_gpu == 0 || sender != receiver) return {};
    return "a rank cannot send a GPU tensor to itself; copy it instead";
  }
  const auto words = [&](const Frame& frame) {
    const char* side = frame.is_on_gpu != 0 ? " on a GPU" : " on the CPU";
    return fmt::format("{} element(s) of {}{}", frame.size / size_of(frame.dtype),
                       info(frame.dtype).name, is_on_same_side ? "" : side);
  };
  return fmt::format(
      "rank {} sends {}, but rank {} receives into {}. Both tensors need the same dtype, size and "
      "kind of device",
      sender, words(sent), receiver, words(wanted));
}

std::string explain_departure(const Operation& operation, int peer) {
  const char* deed = operation.kind == Kind::kSend ? "receiving" : "sending";
  return fmt::format("{} shut down or exited without {} it; if a rank failed, see its error",
                     peer == kNoPeer ? "every other rank has" : fmt::format("rank {} has", peer),
                     deed);
}

std::string failure_of(const Operation& operation, std::string_view reason) {
  const int set = operation.request.process_set;
  return fmt::format("{}{} failed: {}", operation.title(),
                     set == 0 ? "" : " in " + name_of_set(set), reason);
}

/// Turns a matched send or receive into an alltoall of its two ranks, in which only it has data.
/// Its partner becomes the same operation, so the two take a collective's way through NCCL.
void make_alltoall(Operation& operation, int sender, int receiver, std::uint64_t id) {
  Request& request = operation.request;
  const Operand tensor = operand_of(operation);
  const TensorView nothing{tensor.input.data, tensor.input.dtype, {0}, {1}};
  const bool sends = operation.kind == Kind::kSend;
  request.operands.clear();
  for (const int rank : {std::min(sender, receiver), std::max(sender, receiver)}) {
    request.operands.push_back({sends && rank == receiver ? tensor.input : nothing,
                                !sends && rank == sender ? tensor.input : nothing,
                                {},
                                tensor.device,
                                rank});
  }
  request.kind = operation.kind = Kind::kAlltoall;
  request.has_outputs = true;
  request.name = operation.key =
      fmt::format("message {} from rank {} to rank {}", id, sender, receiver);
  operation.signature = signature_of(request);
}

}  // namespace

std::string title_of(const Request& request) {
  const int peer = request.operands.at(0).peer;
  std::string title = request.kind == Kind::kSend ? "send to " : "receive from ";
  title +=
      request.kind == Kind::kReceive && peer == kNoPeer ? "any rank" : fmt::format("rank {}", peer);
  if (!request.name.empty()) return fmt::format("{}'s {}", request.name, title);
  return request.tag == 0 ? title : fmt::format("{} with tag {}", title, request.tag);
}

/// The ranks of a process set. Its id may be used again once it has been removed, so frames name it
/// by a *context*: how many sets the two ranks had shared before it.
struct Endpoint::Members {
  std::vector<int> ranks;
  std::vector<std::uint32_t> contexts;
  // The partners of a receive from any rank, and the number of lost peers when they were listed.
  // These two need the progress lock.
  mutable SharedRanks senders{};
  mutable std::optional<std::size_t> lost_when_listed{};

  [[nodiscard]] std::optional<std::uint32_t> context_with(int rank) const {
    const std::size_t index = group_rank_of(rank, ranks);
    if (index == ranks.size() || ranks[index] != rank) return std::nullopt;
    return contexts[index];
  }

  [[nodiscard]] bool matches(const Message& receive, const Offer& offer) const {
    return (receive.peer == kNoPeer || receive.peer == offer.source) &&
           receive.operation->request.tag == offer.frame.tag &&
           context_with(offer.source) == offer.frame.context;
  }
};

/// The link to one rank, and the messages that wait for a frame from it.
struct Endpoint::Peer final : Link::Reader {
  Peer(Endpoint& owner, int other)
      : endpoint(&owner), rank(other), link(owner.streams_.connect(other)) {}

  std::byte* begin_payload(const Frame& frame) override {
    if (frame.type == Frame::Type::kOffer) return eager.reserve(frame.size);
    return endpoint->bytes_for(*accepted.at(frame.id));
  }
  void take(const Frame& frame) override { endpoint->take(*this, frame); }

  Endpoint* endpoint;
  int rank;
  Link link;
  std::map<std::uint64_t, MessageRef> offered;   // sends, by their id
  std::map<std::uint64_t, MessageRef> accepted;  // receives, by the id of their send
  Buffer eager;                                  // the payload of the Offer that is being read
  int ticks_gone = 0;
  bool is_lost = false;
};

Endpoint::Endpoint(const RankContext& context, RunInPair run_in_pair)
    : context_(&context),
      run_in_pair_(std::move(run_in_pair)),
      sets_shared_(static_cast<std::size_t>(context.placement.size)),
      streams_(context) {}

Endpoint::~Endpoint() = default;

void Endpoint::open(int process_set, const std::vector<int>& ranks) {
  Members members{ranks, {}};
  const std::lock_guard lock(inbox_mutex_);
  for (const int rank : ranks) {
    members.contexts.push_back(sets_shared_[static_cast<std::size_t>(rank)]++);
  }
  members_[process_set] = std::make_shared<const Members>(std::move(members));
}

void Endpoint::submit(std::shared_ptr<Operation> operation) {
  const std::lock_guard lock(inbox_mutex_);
  if (failure_) throw CollectiveError(failure_of(*operation, *failure_));
  if (context_->tracer->events().is_on()) context_->tracer->events().submitted(*operation);
  const int peer = operand_of(*operation).peer;
  std::shared_ptr<const Members> members = members_.at(operation->request.process_set);
  inbox_.push_back({std::move(operation), std::move(members), peer});
  has_submissions_ = true;
}

bool Endpoint::poll() {
  if (!is_busy() || has_failed_) return false;
  bool progressed = has_submissions_;
  if (progressed) {
    Messages submitted;
    {
      const std::lock_guard lock(inbox_mutex_);
      submitted.swap(inbox_);
      has_submissions_ = false;
    }
    auto next = submitted.begin();
    pending_.splice(pending_.end(), submitted);
    while (next != pending_.end()) {
      const auto message = next++;
      message->operation->kind == Kind::kSend ? start_send(message) : start_receive(message);
    }
  }
  if (needs_polling()) streams_.receive([this](int rank) { peer_for(rank); });
  for (const auto& [rank, peer] : peers_) {
    if (peer->is_lost) {
      peer->link.discard_queued();
    } else if (peer->link.poll(*peer)) {
      progressed = true;
      peer->ticks_gone = 0;
    }
  }
  progress_count_ += progressed ? 1 : 0;
  return progressed;
}

bool Endpoint::tick() {
  if (has_failed_ || peers_.empty()) return false;
  streams_.receive([this](int rank) { peer_for(rank); });
  const std::size_t before = pending_.size();
  for (const auto& [rank, peer] : peers_) {
    const bool has_ended = peer->link.has_ended();
    // An idle endpoint reads no frames, so a departure that a round has reported does not count
    // yet.
    if (peer->is_lost || !(has_ended || (departed_.contains(rank) && is_busy()))) continue;
    if (++peer->ticks_gone >= (has_ended ? kTicksAfterEnd : kTicksAfterReport)) lose(*peer);
  }
  std::erase_if(unmatched_, [this](MessageRef receive) {
    if (!partners_of(*receive)->empty()) return false;
    context_->supervisor.report(Milestone::kPeerFailedMidOperation);
    finish(receive, explain_departure(*receive->operation, receive->peer));
    return true;
  });
  return pending_.size() != before;
}

void Endpoint::lose(Peer& peer) {
  peer.is_lost = true;
  ++lost_peers_;
  peer.link.discard_queued();
  std::erase_if(offers_, [&](const Offer& offer) {
    return offer.source == peer.rank && !offer.frame.has_payload();
  });
  for (auto* waiting : {&peer.offered, &peer.accepted}) {
    for (const auto& [id, message] : std::exchange(*waiting, {})) {
      context_->supervisor.report(Milestone::kPeerFailedMidOperation);
      finish(message, explain_departure(*message->operation, peer.rank));
    }
  }
}

void Endpoint::fail(const std::string& reason) {
  if (std::exchange(has_failed_, true)) return;
  {
    const std::lock_guard lock(inbox_mutex_);
    failure_ = reason;
    pending_.splice(pending_.end(), inbox_);
    has_submissions_ = false;
  }
  // The links still point into these messages, but are never polled again.
  while (!pending_.empty()) finish(pending_.begin(), reason);
}

Endpoint::Peer& Endpoint::peer_for(int rank) {
  auto found = peers_.find(rank);
  if (found == peers_.end())
    found = peers_.emplace(rank, std::make_unique<Peer>(*this, rank)).first;
  return *found->second;
}

void Endpoint::start_send(MessageRef message) {
  Peer& peer = peer_for(message->peer);
  if (peer.is_lost) return finish(message, explain_departure(*message->operation, peer.rank));
  message->is_over_transport = !streams_.is_in_memory(peer.rank);
  over_transport_ += message->is_over_transport ? 1 : 0;
  Frame offer = frame_for(Frame::Type::kOffer, *message->operation, ++last_id_);
  offer.context = message->members->context_with(peer.rank).value_or(0);
  peer.offered[offer.id] = message;
  peer.link.post(offer, offer.has_payload() ? bytes_for(*message) : nullptr);
}

void Endpoint::start_receive(MessageRef message) {
  const std::span<const int> sources = message->peer == kNoPeer
                                           ? std::span<const int>(message->members->ranks)
                                           : std::span<const int>(&message->peer, 1);
  for (const int rank : sources) {
    peer_for(rank);
    message->is_over_transport = message->is_over_transport || !streams_.is_in_memory(rank);
  }
  over_transport_ += message->is_over_transport ? 1 : 0;
  const auto offer = std::ranges::find_if(
      offers_, [&](const Offer& one) { return message->members->matches(*message, one); });
  if (offer == offers_.end()) return unmatched_.push_back(message);
  answer(message, *offer);
  offers_.erase(offer);
}

void Endpoint::take(Peer& peer, const Frame& frame) {
  using enum Frame::Type;
  if (frame.type == kOffer) {
    Offer offer{peer.rank, frame, std::exchange(peer.eager, {})};
    const auto receive = std::ranges::find_if(
        unmatched_, [&](MessageRef one) { return one->members->matches(*one, offer); });
    if (receive == unmatched_.end()) return offers_.push_back(std::move(offer));
    const auto message = *receive;
    unmatched_.erase(receive);
    return answer(message, offer);
  }
  if (frame.type == kData) {
    const auto receive = peer.accepted.extract(frame.id).mapped();
    return reply(receive, {.type = kDone, .id = frame.id});
  }
  const auto send = peer.offered.at(frame.id);
  const Frame data = frame_for(kData, *send->operation, frame.id);
  if (frame.type == kAccept && data.is_on_gpu == 0) {
    begin_transfer(*send);
    return peer.link.post(data, bytes_for(*send));
  }
  peer.offered.erase(frame.id);
  if (frame.type == kAccept) return move_to_pair(send, frame.id);
  finish(send,
         frame.type == kDone ? "" : mismatch_of(data, context_->placement.rank, frame, peer.rank));
}

void Endpoint::answer(MessageRef receive, const Offer& offer) {
  using enum Frame::Type;
  receive->operation->source = receive->peer = offer.source;
  const std::uint64_t id = offer.frame.id;
  const Frame refusal = frame_for(kRefuse, *receive->operation, id);
  std::string mismatch = mismatch_of(offer.frame, offer.source, refusal, context_->placement.rank);
  if (!mismatch.empty()) return reply(receive, refusal, std::move(mismatch));
  if (offer.frame.has_payload()) {
    std::copy_n(offer.payload.data(), offer.frame.size, bytes_for(*receive));
    return reply(receive, {.type = kDone, .id = id});
  }
  Peer& peer = peer_for(offer.source);
  if (offer.frame.is_on_gpu != 0) {
    return peer.link.post({.type = kAccept, .id = id}, nullptr,
                          [this, receive, id] { move_to_pair(receive, id); });
  }
  begin_transfer(*receive);
  peer.accepted[id] = receive;
  peer.link.post({.type = kAccept, .id = id});
}

void Endpoint::reply(MessageRef receive, const Frame& frame, std::string error) {
  if (receive->copy) {
    const TensorView& tensor = operand_of(*receive->operation).input;
    cpu::strided_copy(row_major_at(receive->copy.get(), tensor), tensor);
  }
  peer_for(receive->peer).link.post(frame, nullptr, [this, receive, error = std::move(error)] {
    finish(receive, error);
  });
}

std::byte* Endpoint::bytes_for(Message& message) const {
  const TensorView& tensor = operand_of(*message.operation).input;
  if (is_row_major(tensor)) return static_cast<std::byte*>(tensor.data);
  message.copy = context_->buffers->lend(bytes_of(tensor));
  if (message.operation->kind == Kind::kSend) {
    cpu::strided_copy(tensor, row_major_at(message.copy.get(), tensor));
  }
  return message.copy.get();
}

void Endpoint::begin_transfer(Message& message) {
  message.is_transferring = true;
  ++transfers_;
  if (message.operation->trace_id != 0) context_->tracer->events().ready(*message.operation);
  if (trace::StepMeter* meter = context_->tracer->meter()) meter->count_transfers(1);
}

void Endpoint::move_to_pair(MessageRef message, std::uint64_t id) {
  const int peer = message->peer;
  const int self = context_->placement.rank;
  const std::shared_ptr<Operation> operation = remove(message, {});
  const bool sends = operation->kind == Kind::kSend;
  make_alltoall(*operation, sends ? self : peer, sends ? peer : self, id);
  try {
    run_in_pair_(peer, operation);
  } catch (const CollectiveError& error) {
    operation->completion.end(error.what());
  }
}

void Endpoint::finish(MessageRef message, std::string_view error) {
  std::string text = error.empty() ? "" : failure_of(*message->operation, error);
  remove(message, text)->completion.end(std::move(text));
}

std::shared_ptr<Operation> Endpoint::remove(MessageRef message, std::string_view error) {
  std::shared_ptr<Operation> operation = std::move(message->operation);
  if (operation->trace_id != 0) {
    trace::EventBuffer& events = context_->tracer->events();
    if (error.empty() && !message->is_transferring) events.ready(*operation);
    events.done(*operation, error.empty() ? streams_.path_to(message->peer) : "", error);
  }
  if (message->is_transferring) {
    --transfers_;
    if (trace::StepMeter* meter = context_->tracer->meter()) meter->count_transfers(-1);
  }
  over_transport_ -= message->is_over_transport ? 1 : 0;
  pending_.erase(message);
  return operation;
}

SharedRanks Endpoint::partners_of(const Message& message) const {
  const auto is_there = [this](int rank) { return !peers_.at(rank)->is_lost; };
  if (message.peer != kNoPeer) {
    return is_there(message.peer) ? SharedRanks(RankSet(message.peer)) : SharedRanks();
  }
  const Members& members = *message.members;
  if (std::exchange(members.lost_when_listed, lost_peers_) == lost_peers_) return members.senders;
  const int self = context_->placement.rank;
  std::vector<int> others;
  std::ranges::copy_if(members.ranks, std::back_inserter(others), [&](int rank) {
    return is_there(rank) && (rank != self || members.ranks.size() == 1);
  });
  RankSet senders = RankSet::of(others);
  if (others.size() > 1) senders.merge(RankSet(self));
  return members.senders = SharedRanks(std::move(senders));
}

void Endpoint::for_each(const std::function<void(Operation&, const SharedRanks&)>& visit) const {
  for (const Message& message : pending_) visit(*message.operation, partners_of(message));
}

bool Endpoint::needs(int rank) const {
  const auto peer = peers_.find(rank);
  return peer != peers_.end() && !peer->second->link.has_ended() &&
         std::ranges::any_of(pending_, [&](const Message& message) {
           return partners_of(message)->contains(rank);
         });
}

}  // namespace roundel::p2p
