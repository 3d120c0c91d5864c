// Data-parallel training from C++: gradients are reduced while the backward pass computes the rest.
#pragma once

#include <functional>

#include "roundel/roundel.hpp"

namespace roundel {

/// One tensor of weights, and the buffer in which the program computes its gradient. It owns
/// neither. Make one with parameter(), which takes two spans or, in eigen.hpp, two matrices.
struct Parameter {
  std::string name;  // the same on every rank
  /// These return the current location of the weights and of the gradient. They are functions
  /// because assigning to a matrix can move its elements.
  std::function<detail::TensorView()> weights;
  std::function<detail::TensorView()> gradient;
};

/// Makes a Parameter from two spans of the same length, whose memory must outlive the optimizer.
template <detail::Writable T, std::size_t kExtent>
Parameter parameter(std::string name, std::span<T, kExtent> weights,
                    std::span<T, kExtent> gradient) {
  return {std::move(name), [weights] { return detail::view_of(weights); },
          [gradient] { return detail::view_of(gradient); }};
}

/// Reduces a model's gradients across the ranks, in place, while its backward pass goes on. In each
/// step, call mark_ready() for each gradient as it is computed, and then finish_step(). The program
/// then updates the weights itself, in the same way on every rank.
///
/// The buffers must outlive the optimizer, and its destructor waits for any that are in flight. Use
/// it from one thread at a time.
class ROUNDEL_API DistributedOptimizer {
 public:
  /// Creates the optimizer without communicating. List the parameters in the order of the forward
  /// pass, and in the same order on every rank. `options.op` must be kAverage, kSum, kMin or kMax.
  /// Two live optimizers whose first parameters have the same name each need an `options.name`.
  explicit DistributedOptimizer(std::vector<Parameter> parameters, const Options& options = {});
  DistributedOptimizer(DistributedOptimizer&& other) noexcept;
  DistributedOptimizer& operator=(DistributedOptimizer&& other) noexcept;
  ~DistributedOptimizer();

  /// Copies the weights of the global rank `root` to every rank. Every rank must call it before its
  /// first step.
  void broadcast_parameters(int root = 0);

  /// Says that the gradient of parameter `index` is complete for this step. Its reduction may start
  /// at once, so the program must not touch it until finish_step() returns. To accumulate over
  /// several batches, mark each gradient only once, after the last batch.
  void mark_ready(std::size_t index);
  /// Waits until every gradient has been reduced across the ranks. A gradient that this rank has
  /// not marked counts as zero, whatever its buffer held.
  void finish_step();
  /// Returns whether any rank marked the gradient of parameter `index` in the step that
  /// finish_step() has just ended. If none did, the gradient is zero.
  [[nodiscard]] bool has_gradient(std::size_t index) const;

  /// Call this on each rank when it runs out of data. It returns once all ranks have called it.
  /// Until then this rank counts as zero in the others' steps, or with kMin and kMax is left out.
  /// Every rank then gets the weights of the last rank to join, whose number is returned.
  int join();

 private:
  class Implementation;
  std::unique_ptr<Implementation> implementation_;
};

}  // namespace roundel
