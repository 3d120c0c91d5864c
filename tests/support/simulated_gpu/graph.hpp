// A simulated CUDA graph: the work that some streams were given while they were capturing.
#pragma once

#include <map>

#include "ops/nccl/api.hpp"
#include "tests/support/simulated_gpu/queue.hpp"

namespace roundel::test {

/// SimulatedGpu's mutex guards it while it is captured, and it is constant afterwards.
class SimulatedGraph {
 public:
  /// Queues one piece of work. It is called at each replay, with the queue that stands for its
  /// stream.
  using Step = std::function<void(Queue&)>;

  SimulatedGraph(gpu::CaptureId number, Queue& origin) : id(number), origin_(&origin) {
    join(origin);
  }

  void add(const Queue& stream, Step step);
  /// Returns the number by which wait() knows this record of an event.
  std::size_t record(const Queue& stream);
  /// Makes the stream part of the capture, if it is not.
  void wait(Queue& stream, std::size_t record);
  /// Ends the capture. Returns false if the origin has not waited for all work of the other
  /// streams.
  bool end(const std::function<Queue&()>& new_queue);
  [[nodiscard]] bool has_ended() const { return has_ended_; }

  /// Each other stream gets a queue of its own, so only the captured events keep the work in order.
  void replay(Queue& stream) const;

  const gpu::CaptureId id;
  std::vector<std::shared_ptr<void>> tokens;  // released when the graph is destroyed

 private:
  /// A vector clock: for each stream, how many of its steps are known to be done.
  using Clock = std::map<const Queue*, std::size_t>;
  using Marks = std::map<std::size_t, Queue::Mark>;  // by record
  /// A step, a record or a wait, and the stream that it was given to.
  struct Node {
    const Queue* stream;
    std::function<void(Queue&, Marks&)> queue;
  };

  void join(Queue& stream);

  Queue* origin_;
  bool has_ended_ = false;
  std::vector<Node> nodes_;
  std::map<const Queue*, Clock> clocks_;
  std::vector<Clock> records_;
  std::vector<Queue*> members_;
  std::map<const Queue*, Queue*> stand_ins_;
};

}  // namespace roundel::test
