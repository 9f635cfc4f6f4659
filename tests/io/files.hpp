#pragma once

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <iterator>

#include "support/assertions.hpp"
#include "tenfuse/io.hpp"

namespace tenfuse::test {

namespace fs = std::filesystem;

/// A folder of its own, and a path in it.
class Files : public testing::Test {
 protected:
  Files() : folder(testing::TempDir() + "tenfuse-XXXXXX") {
    if (mkdtemp(folder.data()) == nullptr) throw std::runtime_error("cannot make " + folder);
    path = folder + "/file";
  }
  ~Files() override {
    std::error_code ignored;
    fs::remove_all(folder, ignored);
  }

  const std::string& holding(const std::string& bytes) const {
    std::ofstream(path, std::ios::binary) << bytes;
    return path;
  }

  std::string contents() const {
    std::ifstream file(path, std::ios::binary);
    return {std::istreambuf_iterator<char>(file), {}};
  }

  int64_t file_count() const { return std::distance(fs::directory_iterator(folder), {}); }

  std::string folder;
  std::string path;
};

}  // namespace tenfuse::test
