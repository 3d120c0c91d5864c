// Trains a network with one hidden layer to tell a ring from its centre. Each rank takes its share
// of every batch, so any number of ranks that divides the batch gives the weights of one process.
//
//   c++ -std=c++20 -O2 train_network.cpp -o train $(pkg-config --cflags --libs roundel eigen3)
//   roundel run -np 4 ./train
#include <Eigen/Core>
#include <iomanip>
#include <iostream>
#include <roundel/eigen.hpp>

namespace {

using Eigen::ArrayXd;
using Eigen::MatrixXd;
using Eigen::VectorXd;

constexpr int kBatch = 120;
constexpr int kHidden = 16;
constexpr int kSteps = 300;
constexpr double kRate = 0.5;

/// A dense layer, whose samples are columns.
struct Layer {
  Layer(int outputs, int inputs)
      : weight(ArrayXd::LinSpaced(Eigen::Index{outputs} * inputs, 1, outputs * inputs)
                   .square()
                   .sin()
                   .reshaped(outputs, inputs)),
        bias(VectorXd::Zero(outputs)),
        weight_gradient(outputs, inputs),
        bias_gradient(outputs) {}

  [[nodiscard]] MatrixXd forward(const MatrixXd& input) const {
    return (weight * input).colwise() + bias;
  }
  /// `slope` is the gradient of the layer's output.
  void backward(const MatrixXd& input, const MatrixXd& slope) {
    weight_gradient.noalias() = slope * input.transpose();
    bias_gradient = slope.rowwise().sum();
  }
  void update() {
    weight -= kRate * weight_gradient;
    bias -= kRate * bias_gradient;
  }

  MatrixXd weight;
  VectorXd bias;
  MatrixXd weight_gradient;
  VectorXd bias_gradient;
};

/// `count` points of the square from -1 to 1, from point number `first` on.
MatrixXd points(int first, int count) {
  const ArrayXd numbers = ArrayXd::LinSpaced(count, first, first + count - 1);
  MatrixXd result(2, count);
  result << numbers.sin().transpose(), (1.7 * numbers).cos().transpose();
  return result;
}

void train() {
  Layer hidden(kHidden, 2);
  Layer output(1, kHidden);
  roundel::DistributedOptimizer optimizer(
      {roundel::parameter("hidden.weight", hidden.weight, hidden.weight_gradient),
       roundel::parameter("hidden.bias", hidden.bias, hidden.bias_gradient),
       roundel::parameter("output.weight", output.weight, output.weight_gradient),
       roundel::parameter("output.bias", output.bias, output.bias_gradient)});
  optimizer.broadcast_parameters();

  const int share = kBatch / roundel::size();
  Eigen::Matrix<double, 1, 1> loss;
  for (int step = 0; step < kSteps; ++step) {
    const MatrixXd inputs = points(step * kBatch + roundel::rank() * share, share);
    const Eigen::ArrayXXd signs = (inputs.colwise().squaredNorm().array() - 1).sign();
    const MatrixXd features = hidden.forward(inputs).array().tanh();
    const Eigen::ArrayXXd margins = signs * output.forward(features).array();
    loss(0) = (-margins).exp().log1p().mean();

    const MatrixXd slope = -signs / (1 + margins.exp()) / share;
    output.backward(features, slope);
    optimizer.mark_ready(3);
    optimizer.mark_ready(2);
    hidden.backward(inputs,
                    (output.weight.transpose() * slope).array() * (1 - features.array().square()));
    optimizer.mark_ready(1);
    optimizer.mark_ready(0);

    optimizer.finish_step();
    hidden.update();
    output.update();
  }

  roundel::allreduce(loss);
  if (roundel::rank() != 0) return;
  std::cout << std::setprecision(15) << "loss " << loss(0) << "\nweights " << output.weight << '\n';
}

}  // namespace

int main() {
  try {
    roundel::init();
    if (kBatch % roundel::size() != 0) {
      throw std::invalid_argument("the number of ranks must divide the batch size, which is 120");
    }
    train();
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
