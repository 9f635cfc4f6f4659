#pragma once

#include <string>
#include <vector>

#include "trainer.hpp"

namespace tenfuse::cli {

struct EpochResult {
  double loss;
  double test_accuracy;
  double images_per_second;
};

/// The file from which a run goes on: a model file, which `eval` takes, with the trainer's state,
/// the settings and the results so far. Every rank makes the same calls, and rank 0 writes.
class Checkpoint {
 public:
  /// `settings` are what a resumed run must share, each under its option's name.
  Checkpoint(std::string path, Metadata settings)
      : path_(std::move(path)), settings_(std::move(settings)) {}
  /// "model.checkpoint.safetensors" for "model.safetensors".
  static std::string path_for(const std::string& model);
  /// Throws InvalidArgument if a stopped run has left one, which a new run would overwrite.
  static void check_absent(const std::string& path);

  void save(const Classifier& model, const Trainer& trainer,
            const std::vector<EpochResult>& results) const;
  /// Throws InvalidArgument if it is missing or has other settings, and FormatError if damaged.
  std::vector<EpochResult> restore(const Classifier& model, Trainer& trainer) const;

 private:
  void check_settings() const;

  std::string path_;
  Metadata settings_;
};

}  // namespace tenfuse::cli
