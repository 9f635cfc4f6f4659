// Trains a small network, with an activation of its own, to tell a ring from its centre.

#include <iostream>
#include <tenfuse/tenfuse.hpp>

using namespace tenfuse;

int main() try {
  const Device device = best_device();
  const Tensor points = randn({1024, 2}, {.device = device});
  const Tensor labels = (sum(points * points, 1) > 1.4).astype(DType::Int64);

  const nn::Linear hidden(2, 64, {.device = device});
  const nn::Linear output(64, 2, {.device = device});
  const auto model = [&](const Tensor& x) {
    // The GEMM, the bias and the squared ReLU are one kernel, whose backward is derived.
    const auto squared_relu = [](Expr acc, Expr bias) { return pow(relu(acc + bias), 2); };
    return output(fused_matmul(x, matrix_transpose(hidden.weight()), squared_relu, hidden.bias()));
  };

  const optim::AdamW optimizer({hidden.weight(), hidden.bias(), output.weight(), output.bias()},
                               {.lr = 0.02});
  for (int step = 0; step < 200; ++step) {
    optimizer.zero_grad();
    cross_entropy(model(points), labels).backward();
    optimizer.step();
  }

  const Tensor right = argmax(model(points), 1) == labels;
  std::cout << "accuracy " << 100 * mean(right.astype(DType::Float32)).item() << "% on " << device
            << '\n';
} catch (const Error& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
