#include "fuzz/file_input.hpp"

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <string_view>

#include "tenfuse/backend.hpp"
#include "tenfuse/error.hpp"
#include "tenfuse/quantized.hpp"

namespace tenfuse::fuzz {
namespace {

namespace fs = std::filesystem;

void require(bool holds, std::string_view otherwise) {
  if (holds) return;
  std::cerr << otherwise << '\n';
  std::abort();
}

struct ScratchFolder {
  ScratchFolder() { require(mkdtemp(path.data()) != nullptr, "cannot make " + path); }
  ~ScratchFolder() {
    std::error_code ignored;
    fs::remove_all(path, ignored);
  }

  std::string path = fs::temp_directory_path() / "tenfuse-fuzz-XXXXXX";
};

/// The library's own allocator rounds sizes up and reuses blocks, which would hide an overrun.
Buffer allocate_exactly(Device /*device*/, int64_t bytes) {
  constexpr int64_t kLargest = int64_t{16} << 20;
  return bytes > kLargest ? nullptr : Buffer(std::malloc(bytes), std::free);
}

void check_tensor(const Tensor& x) {
  if (is_quantized(x)) return check_tensor(QuantizedTensor(x).blocks());
  const int64_t bytes = x.size() * itemsize(x.dtype());
  if (bytes == 0) return;
  // The copy reads every byte, under the sanitizer's eye.
  const std::string copy(static_cast<const char*>(x.data()), bytes);
  require(x.dtype() != DType::Bool || copy.find_first_not_of("\0\1", 0, 2) == std::string::npos,
          "a bool is neither 0 nor 1");
}

}  // namespace

std::string scratch_path(const std::string& name) {
  static const ScratchFolder folder;
  return folder.path + "/" + name;
}

void check_reader(const std::string& name, const uint8_t* data, size_t size,
                  const std::function<TensorMap(const std::string&)>& read) {
  const std::string path = scratch_path(name);
  fs::remove(path);  // Truncating it instead would make some file systems write it to disk.
  std::ofstream(path, std::ios::binary)
      << std::string_view(reinterpret_cast<const char*>(data), size);
  const ScopedContext context({.allocate = allocate_exactly});
  try {
    for (const auto& [key, tensor] : read(path)) check_tensor(tensor);
  } catch (const FormatError& error) {
    require(std::string_view(error.what()).find(path) != std::string_view::npos, error.what());
  } catch (const OutOfMemory&) {
    // Deflate expands about a thousand times, and widening twice more.
    require(size > 4096, "a small file asked for much memory");
  }
}

void check_load(const std::string& name, const uint8_t* data, size_t size) {
  check_reader(name, data, size, [&](const std::string& path) {
    const NamedTensors tensors =
        load_contents(path, {}, {.mmap = size % 2 == 0, .widen = size % 3 != 0}).tensors;
    return TensorMap(tensors.begin(), tensors.end());
  });
}

}  // namespace tenfuse::fuzz
