#include "checkpoint.hpp"

#include <filesystem>

#include "tenfuse/distributed.hpp"

namespace tenfuse::cli {
namespace {

constexpr const char* kResults = "results";

Tensor as_tensor(const std::vector<EpochResult>& results) {
  return from_host(results.data(), DType::Float64, {std::ssize(results), 3});
}

std::vector<EpochResult> results_in(const Tensor& table, int64_t epochs) {
  if (!table.defined() || table.shape() != Shape{epochs, 3}) {
    throw FormatError("it lacks the results of its epochs");
  }
  std::vector<EpochResult> results(epochs);
  table.copy_to_host(results.data(), DType::Float64);
  return results;
}

}  // namespace

std::string Checkpoint::path_for(const std::string& model) {
  const std::string extension = ".safetensors";
  const size_t stem = model.size() - (model.ends_with(extension) ? extension.size() : 0);
  return model.substr(0, stem) + ".checkpoint" + extension;
}

void Checkpoint::check_absent(const std::string& path) {
  if (std::error_code ignored; !std::filesystem::exists(path, ignored)) return;
  throw InvalidArgument("a stopped run has left " + path +
                        "; add --resume to go on from it, or delete it or choose another --out "
                        "to start over");
}

void Checkpoint::save(const Classifier& model, const Trainer& trainer,
                      const std::vector<EpochResult>& results) const {
  TensorMap state = trainer.state();
  state[kResults] = as_tensor(results);
  if (distributed::get_rank() == 0) model.save(path_, state, settings_);
}

void Checkpoint::check_settings() const {
  const Metadata saved = load_metadata(path_);
  std::string differences;
  for (const auto& [option, value] : settings_) {
    if (!saved.contains(option)) throw FormatError(path_ + ": not a checkpoint of `tenfuse train`");
    if (saved.at(option) == value) continue;
    differences.append(differences.empty() ? "--" : ", and --").append(option).append(" ");
    differences.append(saved.at(option)).append(" (now ").append(value).append(")");
  }
  if (differences.empty()) return;
  throw InvalidArgument("--resume: " + path_ + " is from a run with " + differences +
                        "; give the same, or delete it and leave out --resume to start over");
}

std::vector<EpochResult> Checkpoint::restore(const Classifier& model, Trainer& trainer) const {
  if (std::error_code ignored; !std::filesystem::exists(path_, ignored)) {
    throw InvalidArgument("--resume: there is no " + path_ +
                          "; a run writes it after its first epoch, and removes it when done");
  }
  check_settings();
  const TensorMap file = load(path_);
  try {
    TensorMap state = model.restore(file);
    const Tensor table = state[kResults];
    state.erase(kResults);
    trainer.restore(std::move(state));
    return results_in(table, trainer.epochs_done());
  } catch (const Error& error) {
    throw FormatError(path_ + ": cannot resume from it: " + error.what());
  }
}

}  // namespace tenfuse::cli
