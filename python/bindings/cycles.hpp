#pragma once

// Shows Python's collector the functions that tensors hold through their graphs.

#include <atomic>
#include <memory>
#include <vector>

#include "callbacks.hpp"
#include "tenfuse/ops/function.hpp"

namespace tenfuse::python {

/// A Python function that a graph keeps. Its copies share one reference.
class GraphCallback {
 public:
  explicit GraphCallback(nb::handle function) : function_(shared_reference(function)) { ++count; }
  GraphCallback(const GraphCallback& other) : function_(other.function_) { ++count; }
  GraphCallback& operator=(const GraphCallback&) = delete;
  ~GraphCallback() { --count; }

  /// As the function of a checkpoint. It keeps its own results, which may be any Python value.
  std::vector<Tensor> operator()(const std::vector<Tensor>& inputs) const;
  /// As the backward of a Function.
  std::vector<Tensor> operator()(const FunctionContext& context,
                                 const std::vector<Tensor>& grads) const;

  PyObject* function() const { return function_.get(); }
  bool is_only_owner() const { return function_.use_count() == 1; }

  static inline std::atomic<int64_t> count = 0;

 private:
  std::shared_ptr<PyObject> function_;
};

/// The `tp_traverse` of Tensor.
int traverse_tensor(PyObject* self, visitproc visit, void* argument);

/// Makes each full collection also see the functions that several tensors hold together.
void watch_collections(nb::module_& module);

}  // namespace tenfuse::python
