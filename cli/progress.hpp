#pragma once

#include <cstdint>
#include <string>

namespace tenfuse::cli {

/// A bar on standard error if that is a terminal, and nothing otherwise. It erases itself.
class ProgressBar {
 public:
  ProgressBar(std::string label, int64_t total);
  ProgressBar(const ProgressBar&) = delete;
  ProgressBar& operator=(const ProgressBar&) = delete;
  ~ProgressBar();

  void show(int64_t done);

 private:
  std::string label_;
  int64_t total_;
  bool visible_;
  int64_t shown_percent_ = -1;
};

}  // namespace tenfuse::cli
