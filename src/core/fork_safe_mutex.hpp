#pragma once

#include <mutex>

namespace tenfuse {

/// A mutex that `fork` waits for, so that the child never inherits it locked. It must never be
/// destroyed, and no other ForkSafeMutex may be taken or made while it is held.
class ForkSafeMutex : public std::mutex {
 public:
  ForkSafeMutex();
};

}  // namespace tenfuse
