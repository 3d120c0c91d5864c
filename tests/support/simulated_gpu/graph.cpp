#include "tests/support/simulated_gpu/graph.hpp"

namespace roundel::test {

void SimulatedGraph::add(const Queue& stream, Step step) {
  ++clocks_[&stream][&stream];
  nodes_.push_back(
      {&stream, [step = std::move(step)](Queue& queue, Marks& /*marks*/) { step(queue); }});
}

std::size_t SimulatedGraph::record(const Queue& stream) {
  const std::size_t number = records_.size();
  records_.push_back(clocks_[&stream]);
  nodes_.push_back(
      {&stream, [number](Queue& queue, Marks& marks) { marks[number] = queue.mark(); }});
  return number;
}

void SimulatedGraph::wait(Queue& stream, std::size_t record) {
  if (stream.capture != this) join(stream);
  for (const auto& [other, steps] : records_[record]) {
    std::size_t& known = clocks_[&stream][other];
    known = std::max(known, steps);
  }
  nodes_.push_back({&stream, [record](Queue& queue, Marks& marks) {
                      queue.push([mark = marks.at(record)] { mark.wait(); });
                    }});
}

bool SimulatedGraph::end(const std::function<Queue&()>& new_queue) {
  has_ended_ = true;
  bool is_joined = true;
  for (Queue* member : members_) {
    member->capture = nullptr;
    is_joined = is_joined && clocks_[origin_][member] == clocks_[member][member];
    if (member != origin_) stand_ins_[member] = &new_queue();
  }
  return is_joined;
}

void SimulatedGraph::replay(Queue& stream) const {
  Marks marks;
  for (const Node& node : nodes_) {
    node.queue(node.stream == origin_ ? stream : *stand_ins_.at(node.stream), marks);
  }
}

void SimulatedGraph::join(Queue& stream) {
  stream.capture = this;
  members_.push_back(&stream);
}

}  // namespace roundel::test
