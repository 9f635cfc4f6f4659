#pragma once

#include <functional>

#include "cuda/runtime/context.hpp"

// These rely on the device's context being current.

namespace tenfuse::cuda {

/// The graph that the current stream is being captured into, by anybody; else null.
GraphHandle graph_being_captured();

/// The stream that was current when this thread began to `record`; else the current one.
Stream stream_outside_recording();

/// Throws InvalidArgument in the name of `op` if the current stream is being captured.
void check_not_capturing(const char* op);

/// As the methods of `Backend`.
void order_streams(Stream producer, Stream consumer);
std::function<void()> record(const Context& context, const std::function<void()>& work);

}  // namespace tenfuse::cuda
