// Collects NCCL calls into groups, and overlaps the packing of each group with the one before.
//
//   packing stream   pack 1   pack 2              pack 3
//   main stream               NCCL 1, unpack 1    NCCL 2, unpack 2    NCCL 3, unpack 3
//
// The groups use the two halves of the fusion buffer in turn.
#pragma once

#include <functional>

#include "ops/nccl/communicator.hpp"

namespace roundel::gpu {

/// The streams and the fusion buffer of a Pipeline. Several may share them, one launch at a time.
struct PipelineResources {
  /// One half of the fusion buffer.
  struct Half {
    std::shared_ptr<std::byte> memory;  // if it is null, the first use allocates it
    std::optional<Event> released;      // recorded after its last use, if it has had any
  };

  explicit PipelineResources(const Device& device)
      : main(device), packing(device), packed(device) {}

  Stream main;
  Stream packing;
  Event packed;  // makes one of those wait for the other
  std::array<Half, 2> halves;
};

/// Enqueues one communicator's NCCL calls in groups, with the kernels that pack and unpack their
/// data. Communicator's threading rule applies.
class Pipeline {
 public:
  /// The references must outlive it. NCCL needs every member to use the same part of a registered
  /// buffer, so which half is next depends on this communicator's own groups alone.
  Pipeline(Communicator& communicator, PipelineResources& resources, std::size_t half_size,
           std::size_t first_half = 0)
      : communicator_(&communicator),
        resources_(&resources),
        half_size_(half_size),
        half_(first_half) {}

  [[nodiscard]] std::size_t group_size() const { return communicator_->group_size(); }
  [[nodiscard]] std::size_t group_rank() const { return communicator_->group_rank(); }
  /// The most that take() can give, in bytes.
  [[nodiscard]] std::size_t capacity() const { return half_size_; }

  /// Makes all work until finish() wait for the event.
  void follow(const Event& ready) { ready_.push_back(ready); }
  /// Makes later packing wait for all earlier launches, because it may read their results.
  void follow_earlier_launches() { lets_packing_overtake_ = false; }
  /// The stream for work that must come before the group's calls.
  const Stream& before();
  /// Adds a call to the group, as in Communicator::issue().
  template <typename Function, typename... Arguments>
  void call(Function nccl::Table::*function, Arguments... arguments) {
    calls_.emplace_back(
        [=, this](const Stream& stream) { communicator_->issue(stream, function, arguments...); });
  }
  /// Has `work` queue something on the stream that it is given, once the group's calls are there.
  void after(std::function<void(const Stream&)> work) { after_.push_back(std::move(work)); }

  /// Starts a new group, unless the current one has `size` bytes of the fusion buffer left.
  Task make_room(std::size_t size);
  /// Gives the group a part of the fusion buffer, after make_room(). `size` is a multiple of 16.
  std::byte* take(std::size_t size);

  /// Launches the calls so far, and what comes after them. The group keeps its part of the buffer.
  Task launch();
  Task end_group();
  /// Ends the last group, and forgets the events that were passed to follow().
  Task finish();

 private:
  Communicator* communicator_;
  PipelineResources* resources_;
  std::size_t half_size_;
  std::size_t half_;
  std::size_t taken_ = 0;
  bool lets_packing_overtake_ = true;
  bool has_packed_ = false;  // since the last launch

  std::vector<Event> ready_;
  /// How many of the events in `ready_` each stream has waited for.
  std::size_t followed_by_packing_ = 0;
  std::size_t followed_by_main_ = 0;
  std::vector<std::function<void(const Stream&)>> calls_;
  std::vector<std::function<void(const Stream&)>> after_;
};

}  // namespace roundel::gpu
