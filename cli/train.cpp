// The commands `train` and `eval`.

#include <algorithm>
#include <cmath>
#include <filesystem>
#include <nlohmann/json.hpp>

#include "arguments.hpp"
#include "commands.hpp"
#include "stopwatch.hpp"
#include "text.hpp"
#include "trainer.hpp"

namespace tenfuse::cli {
namespace {

// Keeps small gradients above float16's underflow. The other dtypes have the range without it.
constexpr double kFloat16LossScale = 1024;

std::vector<int64_t> widths_for(const Examples& examples, const std::vector<int64_t>& hidden) {
  std::vector<int64_t> widths = {examples.pixels()};
  widths.insert(widths.end(), hidden.begin(), hidden.end());
  widths.push_back(examples.count_classes());
  return widths;
}

void check_not_among(const std::string& out, const Examples& examples) {
  for (const std::string& path : {examples.images_path, examples.labels_path}) {
    std::error_code ignored;
    if (std::filesystem::equivalent(out, path, ignored)) {
      throw InvalidArgument("--out " + out + " is one of the data files; choose another name");
    }
  }
}

/// A step's loss comes before its update, so the last update shows only in the weights.
void check_finite(double loss, const Classifier& model, DType dtype, const std::string& epoch) {
  const auto guard = no_grad();
  const auto is_finite = [](const Tensor& x) { return std::isfinite(max(abs(x)).item()); };
  if (std::isfinite(loss) && std::ranges::all_of(model.parameters(), is_finite)) return;
  throw Error(std::string(std::isfinite(loss) ? "a weight" : "the loss") + " is not finite in " +
              epoch + ", so nothing was saved; try a lower --lr" +
              (dtype == DType::Float16 ? ", or --dtype bfloat16" : ""));
}

}  // namespace

Json train(const TrainOptions& options, std::ostream& out) {
  const DType dtype = parse_training_dtype(options.dtype);
  const Activation activation = parse_activation(options.activation);
  check_writable(options.out);
  const Device device = open_device(options.device);
  const Examples training = load_examples(options.data, "train", device);
  const Examples test = load_examples(options.data, "t10k", device);
  check_not_among(options.out, training);
  check_not_among(options.out, test);

  const Generator generator(options.seed);
  const std::vector<int64_t> widths = widths_for(training, options.hidden);
  const Classifier model(widths, activation, dtype, device, generator);
  model.check_takes(training);
  model.check_takes(test);
  Trainer trainer(model, training,
                  {options.epochs, options.batch_size, options.lr,
                   dtype == DType::Float16 ? kFloat16LossScale : 1},
                  generator);

  out << "Training " << join(widths, '-') << " with " << name(activation) << " in " << dtype
      << " on " << device << " (" << backend_for(device).description() << "), on "
      << training.count() << " images" << std::endl;

  Json epochs = Json::array();
  double seconds = 0;
  for (int epoch = 1; epoch <= options.epochs; ++epoch) {
    const std::string label = format("epoch %d/%d", epoch, options.epochs);
    const Stopwatch watch;
    const double loss = [&] {
      ProgressBar progress(label, training.count());
      return trainer.run_epoch(progress);
    }();
    const double taken = watch.seconds();
    check_finite(loss, model, dtype, label);
    const double speed = static_cast<double>(training.count()) / taken;
    const double accuracy = model.accuracy(test);
    out << label
        << format("  loss %.4f  test accuracy %.2f%%  %.0f images/s", loss, 100 * accuracy, speed)
        << std::endl;
    epochs.push_back({{"loss", loss}, {"test_accuracy", accuracy}, {"images_per_second", speed}});
    seconds += taken;
  }
  model.save(options.out);
  out << "Saved " << options.out << '\n';
  return {{"device", to_string(device)},
          {"dtype", name(dtype)},
          {"test_accuracy", epochs.back()["test_accuracy"]},
          {"loss", epochs.back()["loss"]},
          {"images_per_second", static_cast<double>(training.count() * options.epochs) / seconds},
          {"cpu_fallbacks", stats().cpu_fallbacks},
          {"model", options.out},
          {"epochs", epochs}};
}

Json eval(const EvalOptions& options, std::ostream& out) {
  const Device device = open_device(options.device);
  const Classifier model = Classifier::load(options.model, device);
  const Examples test = load_examples(options.data, "t10k", device);
  model.check_takes(test);
  const double accuracy = model.accuracy(test);
  out << format("test accuracy %.2f%%", 100 * accuracy) << " on " << test.count() << " images ("
      << device << ")\n";
  return {{"device", to_string(device)},
          {"test_accuracy", accuracy},
          {"images", test.count()},
          {"cpu_fallbacks", stats().cpu_fallbacks}};
}

}  // namespace tenfuse::cli
