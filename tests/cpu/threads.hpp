#pragma once

#include "tenfuse/runtime.hpp"

namespace tenfuse {

/// Sets the thread count until it goes out of scope.
class ScopedThreads {
 public:
  explicit ScopedThreads(int count) : before_(get_num_threads()) { set_num_threads(count); }
  ScopedThreads(const ScopedThreads&) = delete;
  ScopedThreads& operator=(const ScopedThreads&) = delete;
  ~ScopedThreads() { set_num_threads(before_); }

 private:
  int before_;
};

}  // namespace tenfuse
