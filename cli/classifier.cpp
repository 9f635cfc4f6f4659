#include "classifier.hpp"

#include "arguments.hpp"

namespace tenfuse::cli {
namespace {

constexpr int64_t kEvaluationBatch = 1000;
constexpr std::string_view kTraining = "training.";

std::vector<int64_t> widths_of(const TensorMap& state) {
  std::vector<int64_t> widths;
  for (int layer = 0;; layer += 2) {
    const auto weight = state.find(std::to_string(layer) + ".weight");
    if (weight == state.end() || weight->second.ndim() != 2 || weight->second.size() == 0) break;
    if (widths.empty()) widths.push_back(weight->second.shape()[1]);
    widths.push_back(weight->second.shape()[0]);
  }
  if (widths.empty()) throw FormatError("it has no matrix \"0.weight\"");
  return widths;
}

const std::string& entry(const Metadata& metadata, const std::string& key) {
  if (!metadata.contains(key)) throw FormatError("its metadata has no \"" + key + '"');
  return metadata.at(key);
}

}  // namespace

Classifier::Classifier(const std::vector<int64_t>& widths, Activation activation, DType dtype,
                       Device device, const Generator& generator)
    : widths_(widths),
      activation_(activation),
      dtype_(dtype),
      scale_pixels_([dtype](const Expr& pixel) {
        return (pixel.astype(compute_type(dtype)) * (1.0 / 255)).astype(dtype);
      }) {
  const nn::LinearOptions options{.dtype = compute_type(dtype), .device = device};
  for (size_t i = 1; i < widths.size(); ++i) {
    if (i > 1) layers_.append(std::make_shared<nn::Activate>(activation));
    layers_.append(std::make_shared<nn::Linear>(widths[i - 1], widths[i], options, generator));
  }
}

Classifier Classifier::load(const std::string& path, Device device) {
  const TensorMap state = tenfuse::load(path);
  const Metadata metadata = load_metadata(path);
  const auto build = [&](Device on) {
    Classifier model(widths_of(state), parse_activation(entry(metadata, "activation")),
                     parse_training_dtype(entry(metadata, "dtype")), on, Generator(0));
    model.restore(state);
    return model;
  };
  // On the CPU first, where any error is the file's and none the device's.
  try {
    Classifier model = build(Device());
    if (device.is_cpu()) return model;
  } catch (const Error& error) {
    throw FormatError(path + ": not a model from `tenfuse train`: " + error.what());
  }
  return build(device);
}

void Classifier::save(const std::string& path, const TensorMap& training, Metadata settings) const {
  TensorMap file = layers_.state_dict();
  for (const auto& [key, tensor] : training) file[std::string(kTraining) + key] = tensor;
  settings["activation"] = name(activation_);
  settings["dtype"] = name(dtype_);
  tenfuse::save(path, file, settings);
}

TensorMap Classifier::restore(const TensorMap& file) const {
  TensorMap weights;
  TensorMap training;
  for (const auto& [key, tensor] : file)
    (key.starts_with(kTraining) ? training[key.substr(kTraining.size())] : weights[key]) = tensor;
  layers_.load_state_dict(weights);
  return training;
}

Tensor Classifier::logits(const Tensor& images) const {
  return layers_(fused_map(scale_pixels_, images)).astype(compute_type(dtype_));
}

double Classifier::accuracy(const Examples& examples) const {
  const auto guard = no_grad();
  Tensor right = zeros({}, {.dtype = DType::Int64, .device = examples.images.device()});
  for (int64_t first = 0; first < examples.count(); first += kEvaluationBatch) {
    const auto batch = [&](const Tensor& x) {
      return slice(x, 0, first, first + kEvaluationBatch);
    };
    right += sum(argmax(logits(batch(examples.images)), 1) == batch(examples.labels));
  }
  return right.item() / static_cast<double>(examples.count());
}

}  // namespace tenfuse::cli
