#include "fuzz/file_input.hpp"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  tenfuse::fuzz::check_reader("input.idx", data, size, [](const std::string& path) {
    return tenfuse::TensorMap{{"", tenfuse::load_idx(path)}};
  });
  return 0;
}
