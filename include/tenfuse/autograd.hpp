#pragma once

#include <vector>

#include "tenfuse/tensor.hpp"

namespace tenfuse {

/// Whether ops on this thread record their gradients.
TENFUSE_API bool is_grad_enabled();
TENFUSE_API void set_grad_enabled(bool enabled);

/// Sets whether this thread records gradients, until it goes out of scope.
class [[nodiscard]] GradMode {
 public:
  explicit GradMode(bool enabled) : previous_(is_grad_enabled()) { set_grad_enabled(enabled); }
  GradMode(const GradMode&) = delete;
  GradMode& operator=(const GradMode&) = delete;
  ~GradMode() { set_grad_enabled(previous_); }

 private:
  bool previous_;
};

/// `const auto guard = no_grad();` records nothing until the end of the scope.
inline GradMode no_grad() { return GradMode(false); }

/// The gradient of `y` for each of `inputs`, leaving every `.grad()` alone. `grad_output` may be
/// left out for a single element. With `create_graph` the results can be differentiated again. What
/// the graph saved is freed, unless either flag is set. Throws InvalidArgument for an input that
/// `y` does not depend on.
TENFUSE_API std::vector<Tensor> grad(const Tensor& y, const std::vector<Tensor>& inputs,
                                     const Tensor& grad_output = {}, bool create_graph = false,
                                     bool retain_graph = false);

}  // namespace tenfuse
