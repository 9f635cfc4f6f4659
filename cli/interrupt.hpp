#pragma once

#include <stdexcept>
#include <string>

namespace tenfuse::cli {

/// From now on SIGINT and SIGTERM do not end the process, but are noted for `caught_signal`.
void catch_signals();
/// The number of a signal that any rank has caught, or 0. Every rank must ask.
int caught_signal();

/// A command that has stopped cleanly on a signal.
struct Interrupted : std::runtime_error {
  Interrupted(const std::string& message, int signal) : runtime_error(message), signal(signal) {}
  int signal;
};

}  // namespace tenfuse::cli
