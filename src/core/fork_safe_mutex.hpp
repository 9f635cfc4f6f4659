#pragma once

#include <mutex>

namespace tenfuse {

/// A mutex that `fork` waits for, so that the child never inherits it locked. No other
/// ForkSafeMutex may be taken, made or destroyed while it is held.
class ForkSafeMutex : public std::mutex {
 public:
  ForkSafeMutex();
  ~ForkSafeMutex();
};

}  // namespace tenfuse
