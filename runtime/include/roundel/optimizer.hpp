// Data-parallel training from C++. See docs/cpp.md.
#pragma once

#include <functional>

#include "roundel/roundel.hpp"

namespace roundel {

/// One tensor of weights, and the buffer in which the program computes its gradient. It owns
/// neither. eigen.hpp has a parameter() for matrices.
struct Parameter {
  std::string name;  // the same on every rank
  /// These say where the two are at present, since assigning to a matrix can move its elements.
  std::function<detail::TensorView()> weights;
  std::function<detail::TensorView()> gradient;
};

template <detail::Writable T, std::size_t kExtent>
Parameter parameter(std::string name, std::span<T, kExtent> weights,
                    std::span<T, kExtent> gradient) {
  return {std::move(name), [weights] { return detail::view_of(weights); },
          [gradient] { return detail::view_of(gradient); }};
}

/// Reduces a model's gradients in place while its backward pass goes on. The program then updates
/// the weights itself, in the same way on every rank. The buffers must outlive it, and its
/// destructor waits for any that are in flight. One thread at a time.
class ROUNDEL_API DistributedOptimizer {
 public:
  /// List the parameters in the order of the forward pass. It involves no other rank.
  explicit DistributedOptimizer(std::vector<Parameter> parameters, const Options& options = {});
  DistributedOptimizer(DistributedOptimizer&& other) noexcept;
  DistributedOptimizer& operator=(DistributedOptimizer&& other) noexcept;
  ~DistributedOptimizer();

  /// Gives every rank the weights of the global rank `root`. All must call it before their first
  /// step.
  void broadcast_parameters(int root = 0);

  /// Says that the gradient of parameter `index` is complete for this step. It may leave at once,
  /// so the program must not touch it until finish_step() returns.
  void mark_ready(std::size_t index);
  /// Waits until every gradient is the reduction of all ranks'. One that this rank has not marked
  /// counts as zero, whatever its buffer held.
  void finish_step();
  /// After finish_step(): whether any rank has marked that gradient. If none has, it is zero.
  [[nodiscard]] bool has_gradient(std::size_t index) const;

  /// For a rank that has run out of data. Until all have joined it counts as zero in the others'
  /// steps, or with kMin and kMax is left out. Then every rank gets the weights of the last to
  /// join, and that rank is returned.
  int join();

 private:
  class Implementation;
  std::unique_ptr<Implementation> implementation_;
};

}  // namespace roundel
