#include "tenfuse/matmul_plan.hpp"

#include "core/fail.hpp"
#include "core/layout.hpp"

namespace tenfuse {
namespace {

Shape batch_of(const Shape& shape) { return shape.range(0, shape.size() - 2); }

Strides batch_strides(const Shape& shape, const Shape& batch) {
  return broadcast_strides(batch_of(shape), batch_of(contiguous_strides(shape)), batch);
}

}  // namespace

MatmulPlan plan_matmul(const Shape& shape_a, const Shape& shape_b, const char* op) {
  if (shape_a.empty() || shape_b.empty()) {
    fail<ShapeMismatch>(op, "a is ", shape_a, ", b is ", shape_b, "; each needs at least one axis");
  }
  const bool a_is_vector = shape_a.size() == 1;
  const bool b_is_vector = shape_b.size() == 1;
  MatmulPlan plan{
      .m = a_is_vector ? 1 : shape_a[-2], .k = shape_a[-1], .n = b_is_vector ? 1 : shape_b[-1]};
  if (shape_b[b_is_vector ? -1 : -2] != plan.k) {
    fail<ShapeMismatch>(op, "inner sizes differ: a is ", shape_a, ", b is ", shape_b, "; b needs ",
                        plan.k, b_is_vector ? " elements" : " rows");
  }
  plan.batch_shape = broadcast_shapes(batch_of(shape_a), batch_of(shape_b), op);
  plan.batch = plan.batch_shape.numel();
  plan.a_batch_strides = batch_strides(shape_a, plan.batch_shape);
  plan.b_batch_strides = batch_strides(shape_b, plan.batch_shape);
  plan.out_shape = plan.batch_shape;
  if (!a_is_vector) plan.out_shape.push_back(plan.m);
  if (!b_is_vector) plan.out_shape.push_back(plan.n);
  plan.out_shape.numel();
  return plan;
}

}  // namespace tenfuse
