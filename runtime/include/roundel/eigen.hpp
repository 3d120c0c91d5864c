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

/// Reduces the matrix across the ranks, in place.
template <detail::WritableDense Matrix>
void allreduce(Matrix&& matrix, const Options& options = {}) {
  detail::allreduce({detail::view_of(matrix)}, {}, options, detail::Mode::kBlocking).wait();
}

/// Starts an allreduce in place. It takes no temporary, since the matrix must outlive the handle.
template <detail::WritableDense Matrix>
[[nodiscard]] Handle allreduce_async(Matrix& matrix, const Options& options = {}) {
  return detail::allreduce({detail::view_of(matrix)}, {}, options, detail::Mode::kAsync);
}

/// A Parameter for DistributedOptimizer. It refers to the two matrices, which must outlive it.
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

/// Returns every rank's rows, stacked in rank order.
template <typename Derived>
detail::AnyRows<Derived> allgather(const Eigen::DenseBase<Derived>& matrix,
                                   const Options& options = {}) {
  return detail::matrix_of<Derived>(
      detail::allgather(detail::view_of(matrix.derived().eval()), options), matrix.cols());
}

/// Sends the next splits[i] rows to group rank i, or an equal share if there are no splits. Returns
/// the rows received, in rank order.
template <typename Derived>
detail::AnyRows<Derived> alltoall(const Eigen::DenseBase<Derived>& matrix,
                                  std::span<const std::int64_t> splits = {},
                                  const Options& options = {}) {
  return detail::matrix_of<Derived>(
      detail::alltoall(detail::view_of(matrix.derived().eval()), splits, options), matrix.cols());
}

/// Reduces the matrix across the ranks, and returns this rank's rows of the result.
template <typename Derived>
detail::AnyRows<Derived> reducescatter(const Eigen::DenseBase<Derived>& matrix,
                                       const Options& options = {}) {
  return detail::matrix_of<Derived>(
      detail::reducescatter(detail::view_of(matrix.derived().eval()), options), matrix.cols());
}

}  // namespace roundel
