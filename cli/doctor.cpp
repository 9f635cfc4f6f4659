#include <cmath>
#include <nlohmann/json.hpp>

#include "commands.hpp"
#include "text.hpp"

namespace tenfuse::cli {
namespace {

/// Runs a fused layer forward and backward against float64 loops. Returns what is wrong, if
/// anything.
std::optional<std::string> self_test(Device device) try {
  constexpr int64_t kM = 37;
  constexpr int64_t kN = 29;
  constexpr int64_t kK = 41;
  const Generator generator(1);
  const Tensor x = randn({kM, kK}, {}, generator);
  const Tensor weight = randn({kN, kK}, {}, generator) / std::sqrt(kK);
  const Tensor bias = randn({kN}, {}, generator);
  const Tensor leaf = clone(bias).to(device).set_requires_grad();
  const Tensor y = linear(x.to(device), weight.to(device), leaf, Activation::Tanh);
  sum(y).backward();

  const std::vector<double> xs = x.to_vector();
  const std::vector<double> weights = weight.to_vector();
  const std::vector<double> biases = bias.to_vector();
  const std::vector<double> ys = y.to_vector();
  const std::vector<double> bias_gradients = leaf.grad().to_vector();
  const auto is_near = [](double got, double expected) { return std::fabs(got - expected) < 1e-4; };
  for (int64_t column = 0; column < kN; ++column) {
    double gradient = 0;
    for (int64_t row = 0; row < kM; ++row) {
      double z = biases[column];
      for (int64_t k = 0; k < kK; ++k) z += xs[row * kK + k] * weights[column * kK + k];
      if (!is_near(ys[row * kN + column], std::tanh(z))) return "a fused layer gave a wrong value";
      gradient += 1 - std::tanh(z) * std::tanh(z);
    }
    if (!is_near(bias_gradients[column], gradient)) return "a fused layer gave a wrong gradient";
  }
  return std::nullopt;
} catch (const Error& error) {
  return error.what();
}

}  // namespace

Json doctor(std::ostream& out) {
  const std::string target = GemmPlan({.m = 256, .n = 256, .k = 256}).sku().target;
  out << "tenfuse " << version() << "\nCPU target: " << target << "\nThreads: " << get_num_threads()
      << '\n';
  Json devices = Json::array();
  bool ok = true;
  for (const auto& [device, available, detail] : device_reports()) {
    const std::optional<std::string> fault = available ? self_test(device) : std::nullopt;
    const char* status = !available ? "missing" : fault ? "failed" : "ok";
    out << format("%-9s %-8s", to_string(device).c_str(), status) << detail << '\n';
    Json& entry = devices.emplace_back(Json{{"device", to_string(device)},
                                            {"available", available},
                                            {"status", status},
                                            {"detail", detail}});
    if (fault) {
      out << format("%-18s", "") << "self-test: " << *fault << '\n';
      entry["error"] = *fault;
      ok = false;
    }
  }
  const std::string best = to_string(best_device());
  out << "--device auto takes " << best << '\n';
  return {{"version", version()}, {"cpu_target", target}, {"threads", get_num_threads()},
          {"devices", devices},   {"auto", best},         {"ok", ok}};
}

}  // namespace tenfuse::cli
