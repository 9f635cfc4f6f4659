#pragma once

// Each command writes its text to `out`, and returns the same facts for `--json`.

#include <cstdint>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <ostream>
#include <string>
#include <vector>

#include "tenfuse/tenfuse.hpp"

namespace tenfuse::cli {

using Json = nlohmann::ordered_json;

struct TrainOptions {
  std::string data;
  std::string device = "auto";
  std::string dtype = "float32";
  std::vector<int64_t> hidden = {512, 256};
  std::string activation = "gelu";
  int epochs = 8;
  int64_t batch_size = 128;
  double lr = 2e-3;
  uint64_t seed = 0;
  std::string out = "model.safetensors";
  bool resume = false;
};

struct EvalOptions {
  std::string data;
  std::string model;
  std::string device = "auto";
};

struct BenchOptions {
  std::string device = "auto";
  std::string dtype = "float32";
  std::string activation = "gelu";
  std::vector<std::string> shapes;
};

struct ExplainOptions {
  std::string shape;
  std::optional<int64_t> batch;
  std::string device = "auto";
  std::string dtype = "float32";
  std::string layout = "Rcr";
  std::string epilogue = "BiasGelu";
  std::string arch;
  bool tf32 = false;
};

/// Under mpirun, only rank 0 writes text, and the others return null.
Json train(const TrainOptions& options, std::ostream& out);
Json eval(const EvalOptions& options, std::ostream& out);
/// Its "ok" is false if a device that is present fails its self-test.
Json doctor(std::ostream& out);
Json bench(const BenchOptions& options, std::ostream& out);
Json explain(const ExplainOptions& options, std::ostream& out);

}  // namespace tenfuse::cli
