// The collectives on Eigen matrices, arrays, maps and blocks, in either storage order.
// It also makes Eigen::half and Eigen::bfloat16 usable in spans.
#pragma once

#include <Eigen/Core>

#include "roundel/optimizer.hpp"
#include "roundel/roundel.hpp"

namespace roundel {
namespace detail {

template <>
constexpr DType dtype_of<Eigen::half>() {
  return DType::kFloat16;
}
template <>
constexpr DType dtype_of<Eigen::bfloat16>() {
  return DType::kBFloat16;
}

/// Any Eigen matrix, array or expression.
template <typename T>
concept Dense = std::is_base_of_v<Eigen::DenseBase<std::remove_cvref_t<T>>, std::remove_cvref_t<T>>;

/// A matrix, or a view of one, whose elements lie in memory and may be written.
template <typename T>
concept WritableDense = Dense<T> && requires(T matrix) {
  *matrix.data() = *matrix.data();
};

/// The type of a result: a matrix with the scalar and columns of `Derived`, and any number of rows.
template <typename Derived>
using AnyRows = Eigen::Matrix<typename Derived::Scalar, Eigen::Dynamic, Derived::ColsAtCompileTime>;

template <Dense Matrix>
TensorView view_of(const Matrix& matrix) {
  using Scalar = typename Matrix::Scalar;
  return {const_cast<Scalar*>(matrix.data()),
          dtype_of<Scalar>(),
          {matrix.rows(), matrix.cols()},
          {matrix.rowStride(), matrix.colStride()}};
}

template <typename Derived>
AnyRows<Derived> matrix_of(const Rows& rows, Eigen::Index columns) {
  using Scalar = typename Derived::Scalar;
  using RowMajor = Eigen::Matrix<Scalar, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>;
  return Eigen::Map<const RowMajor>(static_cast<const Scalar*>(rows.data.get()), rows.rows,
                                    columns);
}

}  // namespace detail

/// Reduces the matrix across the ranks, in place. The default op is the average. The ranks'
/// matrices must have the same shape, but may differ in storage order.
template <detail::WritableDense Matrix>
void allreduce(Matrix&& matrix, const Options& options = {}) {
  detail::allreduce({detail::view_of(matrix)}, {}, options, detail::Mode::kBlocking).wait();
}

/// Starts an allreduce in place, and returns at once. The matrix must outlive the handle, so it
/// cannot be a temporary.
template <detail::WritableDense Matrix>
[[nodiscard]] Handle allreduce_async(Matrix& matrix, const Options& options = {}) {
  return detail::allreduce({detail::view_of(matrix)}, {}, options, detail::Mode::kAsync);
}

/// Makes a Parameter for DistributedOptimizer from two matrices of the same shape. It refers to
/// them, so they must outlive the optimizer.
template <detail::WritableDense Weights, detail::WritableDense Gradient>
Parameter parameter(std::string name, Weights& weights, Gradient& gradient) {
  return {std::move(name), [&weights] { return detail::view_of(weights); },
          [&gradient] { return detail::view_of(gradient); }};
}

/// Copies the matrix of the global rank `root` to every rank, in place.
template <detail::WritableDense Matrix>
void broadcast(Matrix&& matrix, int root, const Options& options = {}) {
  detail::broadcast(detail::view_of(matrix), root, options, detail::Mode::kBlocking).wait();
}

/// Returns every rank's rows, stacked in rank order. The ranks' matrices must have the same number
/// of columns, but may differ in their number of rows.
template <typename Derived>
detail::AnyRows<Derived> allgather(const Eigen::DenseBase<Derived>& matrix,
                                   const Options& options = {}) {
  return detail::matrix_of<Derived>(
      detail::allgather(detail::view_of(matrix.derived().eval()), options), matrix.cols());
}

/// Cuts the rows into one block for each member of the process set, sends block i to member i, and
/// returns the rows received, in rank order. Block i has splits[i] rows. Without splits the blocks
/// are equal, and the rows must divide evenly.
template <typename Derived>
detail::AnyRows<Derived> alltoall(const Eigen::DenseBase<Derived>& matrix,
                                  std::span<const std::int64_t> splits = {},
                                  const Options& options = {}) {
  return detail::matrix_of<Derived>(
      detail::alltoall(detail::view_of(matrix.derived().eval()), splits, options), matrix.cols());
}

/// Reduces the matrix across the ranks, and returns this rank's rows of the result. If the rows do
/// not divide evenly, the first ranks get one more row each.
template <typename Derived>
detail::AnyRows<Derived> reducescatter(const Eigen::DenseBase<Derived>& matrix,
                                       const Options& options = {}) {
  return detail::matrix_of<Derived>(
      detail::reducescatter(detail::view_of(matrix.derived().eval()), options), matrix.cols());
}

}  // namespace roundel
