// Logistic regression on four data sets, each made only by the rank that owns it.
//
//   c++ -std=c++20 -O2 objective.cpp -o objective $(pkg-config --cflags --libs roundel eigen3)
//   roundel run -np 4 ./objective
#include <Eigen/Core>
#include <iomanip>
#include <iostream>
#include <roundel/eigen.hpp>
#include <vector>

namespace {

constexpr int kDataSets = 4;
constexpr int kRows = 500;  // in each
constexpr int kFeatures = 3;

struct DataSet {
  Eigen::MatrixXd features;
  Eigen::ArrayXd signs;
};

// In the place of reading a file.
DataSet load(int number) {
  const Eigen::ArrayXd t = Eigen::ArrayXd::LinSpaced(kRows, 0, kRows - 1) + number * kRows;
  Eigen::MatrixXd features(kRows, kFeatures);
  features << t.sin(), (0.37 * t).cos(), Eigen::ArrayXd::Ones(kRows);
  const Eigen::ArrayXd scores = (features * Eigen::Vector3d(2, -1, 0.5)).array();
  return {features, (scores + 3 * (1.7 * t).sin()).sign()};
}

// The mean loss and then its gradient, in one vector, so that one allreduce carries both.
Eigen::VectorXd objective(const Eigen::VectorXd& x, const std::vector<DataSet>& owned) {
  Eigen::VectorXd total = Eigen::VectorXd::Zero(1 + kFeatures);
  for (const auto& [features, signs] : owned) {
    const Eigen::ArrayXd odds = (-signs * (features * x).array()).exp();
    total(0) += odds.log1p().sum();
    total.tail(kFeatures) -= features.transpose() * (signs * odds / (1 + odds)).matrix();
  }
  roundel::allreduce(total, {.name = "objective", .op = roundel::ReduceOp::kSum});
  return total / (kDataSets * kRows);
}

}  // namespace

int main() try {
  roundel::init();
  std::vector<DataSet> owned;
  for (int number = roundel::rank(); number < kDataSets; number += roundel::size()) {
    owned.push_back(load(number));
  }

  // Every rank gets the same bits, and so leaves the loop at the same step.
  Eigen::VectorXd x = Eigen::VectorXd::Zero(kFeatures);
  Eigen::VectorXd result = objective(x, owned);
  while (result.tail(kFeatures).norm() > 1e-10) {
    x -= 4 * result.tail(kFeatures);
    result = objective(x, owned);
  }
  if (roundel::rank() == 0) {
    std::cout << std::setprecision(9) << "loss " << result(0) << " at " << x.transpose() << '\n';
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
