// The public C++ interface, as a user has it. It runs alone and on any number of ranks.
#include <doctest/doctest.h>

#include <numeric>
#include <roundel/eigen.hpp>

#include "tests/runtime/api/job.hpp"

using roundel::ReduceOp;
using roundel::test::Job;

TEST_CASE("calls outside init and shutdown say so") {
  CHECK_FALSE(roundel::is_initialized());
  CHECK_THROWS_WITH_AS(roundel::rank(), doctest::Contains("init()"), roundel::NotInitializedError);
  CHECK_THROWS_AS(roundel::barrier(), roundel::NotInitializedError);
}

TEST_CASE_FIXTURE(Job, "spans are reduced and broadcast") {
  CHECK(roundel::local_rank() == rank);
  CHECK(roundel::local_size() == size);
  CHECK(roundel::cross_rank() == 0);
  CHECK(roundel::cross_size() == 1);

  std::vector<double> values(3, 2.0 * rank);
  std::array<double, 3> maxima{};
  roundel::allreduce(values, std::span(maxima), {.op = ReduceOp::kMax});
  CHECK(maxima[2] == 2 * (size - 1));
  roundel::allreduce(std::span(values));
  CHECK(values[0] == doctest::Approx(size - 1));

  std::vector<int> left(2, rank);
  std::vector<int> right(5, 1);
  roundel::grouped_allreduce<int>({left, right}, {.op = ReduceOp::kSum, .postscale = 2});
  CHECK(left == std::vector(2, 2 * rank_sum()));
  CHECK(right == std::vector(5, 2 * size));

  std::vector<Eigen::half> halves(4, Eigen::half(static_cast<float>(rank)));
  roundel::broadcast(std::span(halves), size - 1);
  CHECK(static_cast<float>(halves[3]) == static_cast<float>(size - 1));
  CHECK_THROWS_AS(roundel::broadcast(std::span(halves), size), roundel::UsageError);
}

TEST_CASE_FIXTURE(Job, "a span goes round the ranks") {
  const int previous = (rank + size - 1) % size;
  const std::array sent{rank, 7};
  std::array<int, 2> received{};
  roundel::Handle sending = roundel::send_async(std::span(sent), (rank + 1) % size, {.tag = 3});
  CHECK_THROWS_AS((void)sending.source(), roundel::UsageError);
  CHECK(roundel::recv(std::span(received), roundel::kAnyRank, {.tag = 3}) == previous);
  CHECK(received == std::array{previous, 7});
  sending.wait();

  roundel::Handle receiving = roundel::recv_async(std::span(received), rank);
  roundel::send(std::span(sent), rank);
  receiving.wait();
  CHECK(receiving.source() == rank);
  CHECK(received == sent);
  CHECK_THROWS_AS(roundel::send(std::span(sent), rank, {.tag = -1}), roundel::UsageError);
}

TEST_CASE_FIXTURE(Job, "integers are combined bit by bit") {
  const auto combined = [&](ReduceOp op) {
    std::array bits{1 << rank | 1 << 20};
    roundel::allreduce(std::span(bits), {.op = op});
    return bits[0];
  };
  CHECK(combined(ReduceOp::kBitwiseOr) == (1 << 20) + (1 << size) - 1);
  CHECK(combined(ReduceOp::kBitwiseAnd) == (1 << 20) + (size == 1 ? 1 : 0));
  CHECK(combined(ReduceOp::kBitwiseXor) == (size % 2 << 20) + (1 << size) - 1);
  std::array floats{1.0F};
  CHECK_THROWS_AS(roundel::allreduce(std::span(floats), {.op = ReduceOp::kBitwiseOr}),
                  roundel::UsageError);
}

TEST_CASE_FIXTURE(Job, "a handle waits when it is asked, replaced or destroyed") {
  std::array<std::vector<int>, 3> values{{{1}, {2}, {rank}}};
  {
    roundel::Handle handle = roundel::allreduce_async(std::span(values[0]), {.op = ReduceOp::kSum});
    handle.wait();
    CHECK(handle.done());
    handle = roundel::allreduce_async(std::span(values[1]), {.op = ReduceOp::kSum});
    handle = roundel::broadcast_async(std::span(values[2]), 0);
    CHECK(values[1][0] == 2 * size);
  }
  CHECK(values[0][0] == size);
  CHECK(values[2][0] == 0);
}

TEST_CASE_FIXTURE(Job, "spans of uneven length are gathered, exchanged and scattered") {
  const std::vector<int> mine(static_cast<std::size_t>(rank), rank);
  std::vector<int> expected;
  for (int other = 0; other < size; ++other) {
    expected.insert(expected.end(), static_cast<std::size_t>(other), other);
  }
  const auto gathered = roundel::allgather(std::span(mine));
  CHECK(gathered.values == expected);
  CHECK(gathered.counts.back() == size - 1);

  std::vector<std::int64_t> all_to_first(static_cast<std::size_t>(size));
  all_to_first[0] = rank;
  CHECK(roundel::alltoall(std::span(mine), all_to_first).values ==
        (rank == 0 ? expected : std::vector<int>()));

  std::vector<int> counting(static_cast<std::size_t>(size));
  std::iota(counting.begin(), counting.end(), 0);
  CHECK(roundel::reducescatter(std::span(counting), {.op = ReduceOp::kSum}) ==
        std::vector{rank * size});
}

TEST_CASE_FIXTURE(Job, "Eigen matrices match by position, whatever their storage order") {
  const Eigen::Matrix<double, 2, 3> base{{1, 2, 3}, {4, 5, 6}};
  Eigen::MatrixXd by_columns = base;
  Eigen::Matrix<double, 2, 3, Eigen::RowMajor> by_rows = base;
  if (rank == 0) {
    roundel::allreduce(by_columns, {.op = ReduceOp::kSum});
  } else {
    roundel::allreduce(by_rows, {.op = ReduceOp::kSum});
    by_columns = by_rows;
  }
  CHECK(by_columns == base * size);

  Eigen::Matrix3i grid = Eigen::Matrix3i::Constant(rank + 1);
  roundel::broadcast(grid.row(1), size - 1);
  CHECK(grid.col(2) == Eigen::Vector3i(rank + 1, size, rank + 1));
  roundel::allreduce_async(grid, {.op = ReduceOp::kMin}).wait();
  CHECK(grid.col(0) == Eigen::Vector3i(1, size, 1));

  const Eigen::MatrixXd stacked = roundel::allgather(base * rank);
  CHECK(stacked.rows() == 2 * size);
  CHECK(stacked.bottomRows(2) == base * (size - 1));
  CHECK(roundel::reducescatter(stacked, {.op = ReduceOp::kMax}) == base * rank);
  CHECK(roundel::alltoall(stacked).topRows(2) == base * rank);
}

TEST_CASE_FIXTURE(Job, "results go into the caller's spans, which must fit") {
  std::vector<int> ranks(static_cast<std::size_t>(size));
  std::iota(ranks.begin(), ranks.end(), 0);
  std::vector<int> all(ranks.size());
  std::array own{rank};
  roundel::allgather_into(own, std::span(all));
  CHECK(all == ranks);
  roundel::alltoall_into(ranks, std::span(all));
  CHECK(all == std::vector(ranks.size(), rank));
  roundel::reducescatter_into(ranks, std::span(own), {.op = ReduceOp::kSum});
  CHECK(own[0] == rank * size);
  all.push_back(0);
  std::array<int, 3> three{};
  CHECK_THROWS_WITH_AS(roundel::allreduce(std::span(three).first(2), std::span(three).last(2)),
                       doctest::Contains("overlaps the input"), roundel::UsageError);
  CHECK_THROWS_AS(roundel::allgather_into(own, std::span(all)), roundel::CollectiveError);
}

TEST_CASE_FIXTURE(Job, "a process set holds only its members") {
  if (size == 1) {
    CHECK_THROWS_AS(roundel::add_process_set({0}), roundel::UsageError);
    return;
  }
  const roundel::ProcessSet last = roundel::add_process_set({size - 1});
  std::vector<int> values{rank};
  if (rank == size - 1) {
    roundel::allreduce(std::span(values),
                       {.op = ReduceOp::kSum, .postscale = 2, .process_set = last});
    CHECK(values[0] == 2 * rank);
  } else {
    CHECK_THROWS_AS(roundel::barrier(last), roundel::UsageError);
  }
  roundel::remove_process_set(last);
}
