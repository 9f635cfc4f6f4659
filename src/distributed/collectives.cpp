#include <algorithm>

#include "distributed/world.hpp"
#include "ops/core/apply_map.hpp"
#include "tenfuse/distributed.hpp"
#include "tenfuse/ops/copy.hpp"
#include "tenfuse/ops/creation.hpp"
#include "tenfuse/ops/elementwise.hpp"
#include "tenfuse/ops/views.hpp"

namespace tenfuse::distributed {
namespace {

/// Of a call's other argument, and of its tensors' dtypes and shapes.
int64_t digest(int64_t argument, autograd::TensorList tensors) {
  uint64_t hash = argument;
  const auto add = [&hash](int64_t number) { hash = random_bits(hash, number); };
  for (const Tensor& x : tensors) {
    add(static_cast<int64_t>(x.dtype()));
    add(x.ndim());
    for (const int64_t size : x.shape()) add(size);
  }
  return static_cast<int64_t>(hash);
}

void check_target(const char* op, const Tensor& tensor) {
  check_defined(op, {tensor});
  if (!tensor.is_leaf()) {
    fail<InvalidArgument>(op,
                          "the tensor is the result of a recorded op, and its gradient would "
                          "be wrong afterwards; pass its detach()");
  }
  check_writable_tensor(op, tensor);
}

/// Lets `change` rewrite the elements of `tensor`, as row-major host memory of `dtype`.
template <class Change>
void on_host(const Tensor& tensor, DType dtype, const Change& change) {
  if (tensor.size() == 0) return;
  const Tensor target = tensor.detach();
  const Tensor host = contiguous(target.to(Device()).astype(dtype));
  change(host.data());
  if (host.storage() == target.storage()) {
    target.storage()->mark_written();
  } else {
    assign(target, host);
  }
}

void combine(Transport& transport, const Tensor& tensor, ReduceOp op) {
  const DType dtype = is_floating(tensor.dtype()) ? compute_type(tensor.dtype()) : DType::Int64;
  on_host(tensor, dtype, [&](void* data) { transport.all_reduce(data, tensor.size(), dtype, op); });
}

/// The gradients of the parameters that have one on any rank.
std::vector<Tensor> gradients_anywhere(Transport& transport,
                                       const std::vector<Tensor>& parameters) {
  std::vector<int64_t> present;
  present.reserve(parameters.size());
  for (const Tensor& parameter : parameters) present.push_back(parameter.grad().defined() ? 1 : 0);
  transport.all_reduce(present.data(), std::ssize(present), DType::Int64, ReduceOp::Max);
  std::vector<Tensor> gradients;
  for (size_t i = 0; i < parameters.size(); ++i) {
    if (present[i] == 0) continue;
    if (!parameters[i].grad().defined()) parameters[i].set_grad(zeros_like(parameters[i]));
    gradients.push_back(parameters[i].grad());
  }
  return gradients;
}

/// `bucket` has `count` elements, and one compute type.
void average(Transport& transport, std::span<const Tensor> bucket, int64_t count) {
  const auto make = [](DType dtype) { return Result{Expr::operand(0) / Expr::operand(1), dtype}; };
  const DType dtype = compute_type(bucket[0].dtype());
  const bool travels_as_is = bucket.size() == 1 && bucket[0].dtype() == dtype;
  const Tensor flat = travels_as_is ? bucket[0] : empty({count}, {dtype, bucket[0].device()});
  std::vector<Tensor> parts;
  int64_t first = 0;
  for (const Tensor& grad : bucket) {
    parts.push_back(
        travels_as_is ? flat : reshape(slice(flat, 0, first, first + grad.size()), grad.shape()));
    if (!travels_as_is) assign(parts.back(), grad);
    first += grad.size();
  }
  combine(transport, flat, ReduceOp::Sum);
  for (size_t i = 0; i < bucket.size(); ++i) {
    write_map("average_gradients", cached_formula(make, bucket[i].dtype()),
              {parts[i].to(bucket[i].device()), transport.place().world_size}, {bucket[i]});
  }
}

}  // namespace

int64_t get_rank() { return place().rank; }
int64_t get_local_rank() { return place().local_rank; }
int64_t get_world_size() { return place().world_size; }

void barrier() {
  together("barrier", Collective::Barrier, 0, [](Transport& /*transport*/) {});
}

void all_reduce(const Tensor& tensor, ReduceOp op) {
  check_target("all_reduce", tensor);
  if (op == ReduceOp::LogSumExp)
    fail<InvalidArgument>("all_reduce", "it reduces by sum, max, min or prod, not by logsumexp");
  together("all_reduce", Collective::AllReduce, digest(static_cast<int64_t>(op), {tensor}),
           [&](Transport& transport) { combine(transport, tensor, op); });
}

void broadcast(const Tensor& tensor, int64_t src) {
  check_target("broadcast", tensor);
  if (src < 0 || src >= get_world_size()) {
    fail<InvalidArgument>("broadcast", "src is ", src, "; the ranks are 0 to ",
                          get_world_size() - 1);
  }
  together("broadcast", Collective::Broadcast, digest(src, {tensor}), [&](Transport& transport) {
    on_host(tensor, tensor.dtype(), [&](void* data) {
      transport.broadcast(data, tensor.size() * itemsize(tensor.dtype()), src);
    });
  });
}

void average_gradients(const std::vector<Tensor>& parameters, int64_t bucket_bytes) {
  constexpr const char* kOp = "average_gradients";
  if (bucket_bytes < 0) {
    fail<InvalidArgument>(kOp, "bucket_bytes is ", bucket_bytes, "; it must be 0 or more");
  }
  for (const Tensor& parameter : parameters) {
    check_floating(kOp, parameter);
    if (!parameter.is_leaf()) fail<InvalidArgument>(kOp, "a parameter is not a leaf");
    if (parameter.grad().defined()) check_writable_tensor(kOp, parameter.grad());
  }
  const auto exchange = [&](Transport& transport) {
    const std::vector<Tensor> gradients = gradients_anywhere(transport, parameters);
    for (auto first = gradients.begin(); first != gradients.end();) {
      const DType dtype = compute_type(first->dtype());
      int64_t count = first->size();
      auto last = first + 1;
      for (; last != gradients.end() && compute_type(last->dtype()) == dtype; ++last) {
        if (count + last->size() > bucket_bytes / itemsize(dtype)) break;
        count += last->size();
      }
      average(transport, {first, last}, count);
      first = last;
    }
  };
  together(kOp, Collective::AverageGradients, digest(bucket_bytes, parameters), exchange);
}

}  // namespace tenfuse::distributed
