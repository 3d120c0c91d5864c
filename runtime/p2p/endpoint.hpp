// Send and receive. A message concerns two ranks, so there is no vote: a receive takes the oldest
// send that has its peer, its tag and its process set. link.hpp has the protocol.
//
// Messages do not depend on their process set's worker, which closes as soon as any member shuts
// down. Two ranks can go on talking after a third has exited.
#pragma once

#include <list>

#include "runtime/base/shared_ranks.hpp"
#include "runtime/p2p/link.hpp"
#include "runtime/p2p/streams.hpp"
#include "runtime/submission/operation.hpp"

namespace roundel::p2p {

/// The title of a send or a receive, such as "send to rank 1 with tag 7".
std::string title_of(const Request& request);

/// All the sends and receives of one rank. It has no thread: the Engine polls it. Any thread may
/// call open() and submit(); the rest needs the engine's progress lock.
class Endpoint {
 public:
  /// Takes an operation on GPU tensors that has found its partner on `peer`, and has become a
  /// collective of the two. It may throw CollectiveError.
  using RunInPair = std::function<void(int peer, std::shared_ptr<Operation>)>;

  Endpoint(const RankContext& context, RunInPair run_in_pair);
  Endpoint(const Endpoint&) = delete;
  Endpoint& operator=(const Endpoint&) = delete;
  ~Endpoint();

  /// Makes a new process set known. Two ranks must open those that they share in the same order.
  void open(int process_set, const std::vector<int>& ranks);
  /// Throws CollectiveError after fail().
  void submit(std::shared_ptr<Operation> operation);

  /// Returns whether it made progress.
  bool poll();
  /// Fails the operations whose peers have shut down. Call it on the engine's tick.
  bool tick();
  /// Notes ranks that have shut down, of which some may never have sent to this one.
  void hear_of_departure(const RankSet& ranks) { departed_.merge(ranks); }
  /// Fails every operation, now and later, with `reason`.
  void fail(const std::string& reason);
  /// Tells the peers that this rank will send and receive no more. Call fail() first.
  void close() { streams_.close(departed_); }

  [[nodiscard]] bool is_busy() const { return has_submissions_ || !pending_.empty(); }
  [[nodiscard]] bool needs_polling() const { return over_transport_ != 0; }

  /// The rest is for the watchdog. This calls `visit` with each pending operation, oldest first,
  /// and the ranks that could end it. If there are several, this rank is listed with them.
  void for_each(const std::function<void(Operation&, const SharedRanks&)>& visit) const;
  /// Whether an operation waits for `rank`, which has not said that it has shut down.
  [[nodiscard]] bool needs(int rank) const;
  /// Whether a message has been matched and is on its way, which waits for no program.
  [[nodiscard]] bool is_transferring() const { return transfers_ != 0; }
  [[nodiscard]] bool is_settled() const { return !has_submissions_ && !is_transferring(); }
  [[nodiscard]] std::uint64_t progress_count() const { return progress_count_; }

 private:
  struct Members;
  struct Peer;

  /// A send or a receive, from its submission to its end.
  struct Message {
    std::shared_ptr<Operation> operation;
    std::shared_ptr<const Members> members;
    int peer;  // kNoPeer while a receive from any rank is unmatched
    bool is_over_transport = false;
    bool is_transferring = false;
    std::shared_ptr<std::byte> copy{};  // in row-major order, if the tensor is not
  };
  using Messages = std::list<Message>;
  using MessageRef = Messages::iterator;

  /// An Offer that no receive has matched yet.
  struct Offer {
    int source;
    Frame frame;
    Buffer payload;
  };

  Peer& peer_for(int rank);
  void start_send(MessageRef message);
  void start_receive(MessageRef message);
  void take(Peer& peer, const Frame& frame);
  void answer(MessageRef receive, const Offer& offer);
  /// Sends the last frame of a receive, and ends it once that has left.
  void reply(MessageRef receive, const Frame& frame, std::string error = {});
  void lose(Peer& peer);
  [[nodiscard]] SharedRanks partners_of(const Message& message) const;

  /// The tensor's bytes in row-major order. If the tensor has another layout, they are a copy.
  std::byte* bytes_for(Message& message) const;
  void begin_transfer(Message& message);
  void move_to_pair(MessageRef message, std::uint64_t id);
  void finish(MessageRef message, std::string_view error = {});
  /// Takes a message off the list, and returns its operation.
  std::shared_ptr<Operation> remove(MessageRef message, std::string_view error);

  const RankContext* context_;
  RunInPair run_in_pair_;

  std::mutex inbox_mutex_;
  Messages inbox_;
  std::map<int, std::shared_ptr<const Members>> members_;  // by process set
  std::vector<std::uint32_t> sets_shared_;                 // so far, with each rank
  std::optional<std::string> failure_;
  std::atomic<bool> has_submissions_{false};

  Streams streams_;
  std::map<int, std::unique_ptr<Peer>> peers_;
  Messages pending_;
  std::list<MessageRef> unmatched_;  // receives, oldest first
  std::list<Offer> offers_;          // oldest first
  RankSet departed_;
  std::uint64_t last_id_ = 0;
  std::uint64_t progress_count_ = 0;
  std::size_t lost_peers_ = 0;
  std::size_t transfers_ = 0;
  std::size_t over_transport_ = 0;  // how many messages need it
  bool has_failed_ = false;
};

}  // namespace roundel::p2p
