#include "dataset.hpp"

#include <zlib.h>

#include <filesystem>
#include <set>
#include <sstream>

namespace tenfuse::cli {
namespace {

constexpr int64_t kUsualClasses = 10;

template <class... Parts>
[[noreturn]] void reject(const std::string& path, const Parts&... parts) {
  std::ostringstream text;
  ((text << path << ": ") << ... << parts);
  throw FormatError(text.str());
}

std::string find_file(const std::string& folder, const std::string& stem, const std::string& kind) {
  std::error_code ignored;
  if (!std::filesystem::is_directory(folder, ignored)) {
    throw InvalidArgument("--data " + folder + " is not a folder");
  }
  const std::string start = std::filesystem::path(folder) / stem;
  // Some archives unpack with a dot before the kind.
  for (const char* separator : {"-", "."}) {
    for (const char* extension : {"", ".gz"}) {
      std::string path = std::string(start).append(separator).append(kind).append(extension);
      if (std::filesystem::exists(path, ignored)) return path;
    }
  }
  throw InvalidArgument(start + '-' + kind + " is missing, both plain and as .gz");
}

Tensor load_bytes(const std::string& path) {
  Tensor x = load_idx(path);
  if (x.dtype() != DType::UInt8)
    reject(path, "its elements are not unsigned bytes, as MNIST's are");
  return x;
}

}  // namespace

void Examples::check_fits(int64_t model_pixels, int64_t model_classes) const {
  if (pixels() != model_pixels) {
    reject(images_path, "its images have ", pixels(), " pixels, but the model takes ",
           model_pixels);
  }
  if (const auto largest = max(labels).item<int64_t>(); largest >= model_classes) {
    reject(labels_path, "it has the label ", largest, ", but the classes are 0 to ",
           model_classes - 1);
  }
}

int64_t Examples::count_classes() const {
  const std::vector<int64_t> all = labels.to_vector<int64_t>();
  const std::set<int64_t> used(all.begin(), all.end());
  int64_t classes = kUsualClasses;
  while (used.contains(classes)) ++classes;
  return classes;
}

Examples load_examples(const std::string& folder, const std::string& part, Device device) {
  const std::string images_path = find_file(folder, part + "-images", "idx3-ubyte");
  const std::string labels_path = find_file(folder, part + "-labels", "idx1-ubyte");
  const Tensor images = load_bytes(images_path);
  const Tensor labels = load_bytes(labels_path);
  if (images.ndim() != 3 || images.size() == 0) {
    reject(images_path, "its shape is ", images.shape(),
           ", but images are [count, rows, columns], with no size of 0");
  }
  if (labels.ndim() != 1)
    reject(labels_path, "its shape is ", labels.shape(), ", but labels are [count]");
  if (labels.size() != images.shape()[0]) {
    reject(labels_path, "it has ", labels.size(), " labels for the ", images.shape()[0],
           " images of ", images_path);
  }
  uint32_t checksum = 0;
  for (const Tensor& bytes : {images, labels})
    checksum = crc32_z(checksum, static_cast<const Bytef*>(bytes.data()), bytes.size());
  return {reshape(images, {labels.size(), -1}).to(device), labels.astype(DType::Int64).to(device),
          images_path, labels_path, checksum};
}

}  // namespace tenfuse::cli
