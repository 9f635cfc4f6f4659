// The commands `train` and `eval`.

#include <algorithm>
#include <cmath>
#include <filesystem>
#include <nlohmann/json.hpp>

#include "arguments.hpp"
#include "checkpoint.hpp"
#include "commands.hpp"
#include "interrupt.hpp"
#include "ranks.hpp"
#include "stopwatch.hpp"
#include "tenfuse/distributed.hpp"
#include "text.hpp"

namespace tenfuse::cli {
namespace {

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

/// What the weights depend on, but for the device and the number of ranks, which only round.
Metadata settings_of(const TrainOptions& options, const Examples& training) {
  return {{"activation", std::string(name(parse_activation(options.activation)))},
          {"batch-size", std::to_string(options.batch_size)},
          {"data", format("of checksum %08x", training.checksum)},
          {"dtype", options.dtype},
          {"epochs", std::to_string(options.epochs)},
          {"hidden", join(options.hidden, ',')},
          {"lr", Json(options.lr).dump()},
          {"seed", std::to_string(options.seed)}};
}

/// A step's loss comes before its update, so the last update shows only in the weights.
void check_finite(double loss, const Classifier& model, const std::string& epoch) {
  const auto guard = no_grad();
  const auto is_finite = [](const Tensor& x) { return std::isfinite(max(abs(x)).item()); };
  if (std::isfinite(loss) && std::ranges::all_of(model.parameters(), is_finite)) return;
  throw Error(std::string(std::isfinite(loss) ? "a weight" : "the loss") + " is not finite in " +
              epoch + ", so the model was not saved; try a lower --lr" +
              (model.dtype() == DType::Float16 ? ", or --dtype bfloat16" : ""));
}

/// The part of `train` that follows its checks.
struct Run {
  const TrainOptions& options;
  const Classifier& model;
  const Examples& training;
  const Examples& test;
  Trainer& trainer;
  const Checkpoint& checkpoint;
  std::vector<EpochResult> results;

  void next_epoch(std::ostream& out) {
    const std::string label = format("epoch %zu/%d", results.size() + 1, options.epochs);
    const int64_t images = trainer.images_left();
    const int64_t skipped = trainer.skipped_steps();
    const Stopwatch watch;
    const std::optional<double> loss = [&] {
      ProgressBar progress(label, training.count());
      return trainer.run_epoch(progress);
    }();
    const double speed = static_cast<double>(images) / watch.seconds();
    check_finite(loss ? *loss : trainer.loss_sum(), model, label);
    if (!loss) {
      checkpoint.save(model, trainer, results);
      throw Interrupted("stopped in " + label + "; add --resume to go on from " +
                            Checkpoint::path_for(options.out),
                        caught_signal());
    }
    const double accuracy = speaks_for_the_job() ? model.accuracy(test) : 0;
    results.push_back({*loss, accuracy, speed});
    if (std::ssize(results) < options.epochs) checkpoint.save(model, trainer, results);
    out << label
        << format("  loss %.4f  test accuracy %.2f%%  %.0f images/s", *loss, 100 * accuracy, speed);
    if (trainer.skipped_steps() > skipped)
      out << "  (steps skipped for overflow: " << trainer.skipped_steps() - skipped << ')';
    out << std::endl;
  }

  Json report() const {
    Json epochs = Json::array();
    double seconds_an_image = 0;
    for (const auto [loss, accuracy, speed] : results) {
      epochs.push_back({{"loss", loss}, {"test_accuracy", accuracy}, {"images_per_second", speed}});
      seconds_an_image += 1 / speed / options.epochs;
    }
    return {{"device", to_string(training.images.device())},
            {"dtype", name(model.dtype())},
            {"ranks", distributed::get_world_size()},
            {"test_accuracy", results.back().test_accuracy},
            {"loss", results.back().loss},
            {"images_per_second", 1 / seconds_an_image},
            {"skipped_steps", trainer.skipped_steps()},
            {"cpu_fallbacks", stats().cpu_fallbacks},
            {"model", options.out},
            {"epochs", epochs}};
  }
};

}  // namespace

Json train(const TrainOptions& options, std::ostream& text) {
  const int64_t ranks = join_ranks();
  std::ostream nowhere(nullptr);
  std::ostream& out = speaks_for_the_job() ? text : nowhere;
  const DType dtype = parse_training_dtype(options.dtype);
  const Activation activation = parse_activation(options.activation);
  const std::string checkpoint_path = Checkpoint::path_for(options.out);
  if (speaks_for_the_job()) {
    check_writable(options.out, {{"dtype", options.dtype}});
    check_writable(checkpoint_path);
    if (!options.resume) Checkpoint::check_absent(checkpoint_path);
  }
  const Device device = open_own_device(options.device);
  const Examples training = load_examples(options.data, "train", device);
  const Examples test = load_examples(options.data, "t10k", device);
  check_not_among(options.out, training);
  check_not_among(options.out, test);

  const Generator generator(options.seed);
  const std::vector<int64_t> widths = widths_for(training, options.hidden);
  const Classifier model(widths, activation, dtype, device, generator);
  model.check_takes(training);
  model.check_takes(test);
  Trainer trainer(model, training, {options.epochs, options.batch_size, options.lr}, generator);
  const Metadata settings = settings_of(options, training);
  const Checkpoint checkpoint(checkpoint_path, settings);
  Run run{options, model, training, test, trainer, checkpoint, {}};
  if (options.resume) run.results = checkpoint.restore(model, trainer);
  check_ranks_agree(Json{settings, run.results.size(), trainer.images_left()}.dump());
  for (const Tensor& parameter : model.parameters()) distributed::broadcast(parameter);

  catch_signals();
  out << (options.resume ? "Resuming " : "Training ") << join(widths, '-') << " with "
      << name(activation) << " in " << dtype << " on " << device << " ("
      << backend_for(device).description() << "), on " << training.count() << " images"
      << (ranks > 1 ? " shared by " + std::to_string(ranks) + " ranks" : "") << std::endl;
  while (std::ssize(run.results) < options.epochs) run.next_epoch(out);
  if (!speaks_for_the_job()) return nullptr;
  model.save(options.out);
  std::error_code ignored;
  std::filesystem::remove(checkpoint_path, ignored);
  out << "Saved " << options.out << '\n';
  return run.report();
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
