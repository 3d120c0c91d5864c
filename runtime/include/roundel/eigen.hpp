// The collectives on Eigen matrices, arrays, maps and blocks, in either storage order.
// It also makes Eigen::half and Eigen::bfloat16 usable in spans.
#pragma once

#include <Eigen/Core>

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

template <typename T>
concept Dense = std::is_base_of_v<Eigen::DenseBase<std::remove_cvref_t<T>>, std::remove_cvref_t<T>>;

/// A matrix, or a view of one, whose elements lie in memory and may be written.
template <typename T>
concept WritableDense = Dense<T> && requires(T matrix) {
  *matrix.data() = *matrix.data();
};

/// Like `Derived`, with any number of rows.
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

/// In place.
template <detail::WritableDense Matrix>
void allreduce(Matrix&& matrix, const Options& options = {}) {
  detail::allreduce({detail::view_of(matrix)}, {}, options, detail::Mode::kBlocking).wait();
}

/// Takes no temporary, since the matrix must outlive the handle.
template <detail::WritableDense Matrix>
[[nodiscard]] Handle allreduce_async(Matrix& matrix, const Options& options = {}) {
  return detail::allreduce({detail::view_of(matrix)}, {}, options, detail::Mode::kAsync);
}

/// In place.
template <detail::WritableDense Matrix>
void broadcast(Matrix&& matrix, int root, const Options& options = {}) {
  detail::broadcast(detail::view_of(matrix), root, options, detail::Mode::kBlocking).wait();
}

/// Every rank's rows, stacked in rank order.
template <typename Derived>
detail::AnyRows<Derived> allgather(const Eigen::DenseBase<Derived>& matrix,
                                   const Options& options = {}) {
  return detail::matrix_of<Derived>(
      detail::allgather(detail::view_of(matrix.derived().eval()), options), matrix.cols());
}

/// Member i gets the next splits[i] rows; with no splits, an equal share.
template <typename Derived>
detail::AnyRows<Derived> alltoall(const Eigen::DenseBase<Derived>& matrix,
                                  std::span<const std::int64_t> splits = {},
                                  const Options& options = {}) {
  return detail::matrix_of<Derived>(
      detail::alltoall(detail::view_of(matrix.derived().eval()), splits, options), matrix.cols());
}

/// This rank's rows of the reduction.
template <typename Derived>
detail::AnyRows<Derived> reducescatter(const Eigen::DenseBase<Derived>& matrix,
                                       const Options& options = {}) {
  return detail::matrix_of<Derived>(
      detail::reducescatter(detail::view_of(matrix.derived().eval()), options), matrix.cols());
}

}  // namespace roundel
