// The seeds name the shards "a" and "b". The tensor "outside" is in a file that no index may reach.

#include <cstdlib>
#include <filesystem>

#include "fuzz/file_input.hpp"
#include "tenfuse/ops/creation.hpp"

using namespace tenfuse;

extern "C" int LLVMFuzzerInitialize(int* /*count*/, char*** /*arguments*/) {
  std::filesystem::create_directory(fuzz::scratch_path("model"));
  save(fuzz::scratch_path("model/a"), {{"x", ones({2})}, {"y", ones({})}});
  save(fuzz::scratch_path("model/b"), {{"z", ones({0})}});
  save(fuzz::scratch_path("c"), {{"outside", ones({1})}});
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  fuzz::check_reader("model/input.safetensors.index.json", data, size, [](const std::string& path) {
    load_metadata(path);
    TensorMap tensors = load(path);
    if (tensors.contains("outside")) std::abort();
    return tensors;
  });
  return 0;
}
