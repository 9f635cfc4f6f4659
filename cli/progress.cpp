#include "progress.hpp"

#include <unistd.h>

#include <iostream>

#include "ranks.hpp"

namespace tenfuse::cli {

ProgressBar::ProgressBar(std::string label, int64_t total)
    : label_(std::move(label)),
      total_(total),
      visible_(isatty(STDERR_FILENO) != 0 && speaks_for_the_job()) {}

ProgressBar::~ProgressBar() {
  if (visible_) std::cerr << "\r\033[K";
}

void ProgressBar::show(int64_t done) {
  constexpr int64_t kWidth = 30;
  const int64_t percent = 100 * done / total_;
  if (!visible_ || percent == shown_percent_) return;
  shown_percent_ = percent;
  const int64_t filled = kWidth * done / total_;
  std::cerr << '\r' + label_ + " [" + std::string(filled, '=') + std::string(kWidth - filled, ' ') +
                   "] " + std::to_string(percent) + '%';
}

}  // namespace tenfuse::cli
