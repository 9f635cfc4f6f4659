#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "arguments.hpp"
#include "commands.hpp"
#include "stopwatch.hpp"
#include "text.hpp"

namespace tenfuse::cli {
namespace {

using Work = std::function<void()>;

constexpr int kRounds = 7;
constexpr double kTurnSeconds = 0.03;

double seconds_per_call(const Work& work, int64_t calls, Device device) {
  const Stopwatch watch;
  for (int64_t i = 0; i < calls; ++i) work();
  synchronize(device);
  return watch.seconds() / static_cast<double>(calls);
}

/// The median seconds of each. They take turns, so that a drifting clock rate treats all alike.
std::vector<double> time_in_turns(const std::vector<Work>& works, Device device) {
  std::vector<int64_t> calls;
  for (const Work& work : works) {
    seconds_per_call(work, 1, device);
    calls.push_back(
        static_cast<int64_t>(std::ceil(kTurnSeconds / seconds_per_call(work, 1, device))));
  }
  std::vector<std::vector<double>> samples(works.size());
  for (int round = 0; round < kRounds; ++round) {
    for (size_t i = 0; i < works.size(); ++i)
      samples[i].push_back(seconds_per_call(works[i], calls[i], device));
  }
  std::vector<double> medians;
  for (std::vector<double>& each : samples) {
    std::ranges::sort(each);
    medians.push_back(each[kRounds / 2]);
  }
  return medians;
}

void check_agreement(const Tensor& fused, const Tensor& unfused) {
  const double tolerance = itemsize(fused.dtype()) == 2 ? 0x1p-5 : 1e-4;
  if (!(max(abs(fused - unfused)).item() <= tolerance * max(abs(unfused)).item())) {
    throw Error("the fused and the unfused layer disagree; run `tenfuse doctor`");
  }
}

Json bench_shape(GemmShape shape, const TensorOptions& options, Activation activation,
                 double peak) {
  const auto leaf = [&](const Shape& sizes, double scale) {
    return (randn(sizes, options) * scale).set_requires_grad();
  };
  const Tensor x = leaf({shape.m, shape.k}, 1);
  const Tensor weight = leaf({shape.n, shape.k}, 1 / std::sqrt(shape.k));
  const Tensor bias = leaf({shape.n}, 1);
  const Tensor d_y = randn({shape.m, shape.n}, options);

  const auto bare = [&] { return matmul_bt(x, weight); };
  const auto fused = [&] { return linear(x, weight, bias, activation); };
  const auto unfused = [&] { return activate(activation, bare() + bias); };
  const auto forward = [](auto layer) {
    return [layer] {
      const auto guard = no_grad();
      layer();
    };
  };
  const auto both = [&](auto layer) {
    return [&, layer] { grad(layer(), {x, weight, bias}, d_y); };
  };
  check_agreement(fused(), unfused());
  const std::vector<double> seconds =
      time_in_turns({forward(bare), forward(fused), forward(unfused), both(fused), both(unfused)},
                    options.device);
  return {{"shape", shape.text()},
          {"bare_ms", 1e3 * seconds[0]},
          {"fused_ms", 1e3 * seconds[1]},
          {"unfused_ms", 1e3 * seconds[2]},
          {"fused_with_backward_ms", 1e3 * seconds[3]},
          {"unfused_with_backward_ms", 1e3 * seconds[4]},
          {"fused_gflops", 1e-9 * shape.flops() / seconds[1]},
          {"share_of_peak", shape.flops() / seconds[1] / peak}};
}

std::string format_row(const Json& row) {
  const auto at = [&](const char* key) { return row[key].get<double>(); };
  return format("%-18s %9.3f %9.3f %9.3f %6.2fx %10.0f %5.0f%% %10.3f %9.3f %6.2fx\n",
                row["shape"].get<std::string>().c_str(), at("bare_ms"), at("fused_ms"),
                at("unfused_ms"), at("unfused_ms") / at("fused_ms"), at("fused_gflops"),
                100 * at("share_of_peak"), at("fused_with_backward_ms"),
                at("unfused_with_backward_ms"),
                at("unfused_with_backward_ms") / at("fused_with_backward_ms"));
}

std::vector<GemmShape> shapes_for(const std::vector<std::string>& texts, Device device) {
  std::vector<GemmShape> shapes;
  std::ranges::transform(texts, std::back_inserter(shapes), parse_shape);
  if (!shapes.empty()) return shapes;
  if (backend_for(device).is_emulated()) return {{128, 256, 784}};
  if (device.is_cpu()) return {{1024, 3072, 768}, {8192, 512, 64}, {128, 256, 784}};
  return {{4096, 4096, 4096}, {8192, 3072, 768}, {65536, 512, 128}};
}

}  // namespace

Json bench(const BenchOptions& options, std::ostream& out) {
  const DType dtype = parse_training_dtype(options.dtype);
  const Activation activation = parse_activation(options.activation);
  const Device device = open_device(options.device);
  const std::vector<GemmShape> shapes = shapes_for(options.shapes, device);
  Backend& backend = backend_for(device);
  const double peak = backend.measure_peak_flops(dtype);
  out << "linear with " << name(activation) << " in " << dtype << " on " << device << " ("
      << backend.description() << ")\n"
      << format("Measured limit, a multiply-add loop: %.0f GFLOP/s\n\n", 1e-9 * peak)
      << format("%-18s %-55s  %s\n", "", "---- forward, ms", "-- with backward, ms")
      << format("%-18s %9s %9s %9s %7s %10s %6s %10s %9s %7s\n", "MxNxK", "bare", "fused",
                "unfused", "gain", "GFLOP/s", "limit", "fused", "unfused", "gain");
  Json rows = Json::array();
  for (const GemmShape& shape : shapes) {
    rows.push_back(bench_shape(shape, {.dtype = dtype, .device = device}, activation, peak));
    out << format_row(rows.back()) << std::flush;
  }
  return {{"device", to_string(device)}, {"description", backend.description()},
          {"dtype", name(dtype)},        {"activation", name(activation)},
          {"peak_gflops", 1e-9 * peak},  {"results", rows}};
}

}  // namespace tenfuse::cli
