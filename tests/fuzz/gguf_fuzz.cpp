#include "fuzz/file_input.hpp"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  tenfuse::fuzz::check_load("input.gguf", data, size);
  return 0;
}
