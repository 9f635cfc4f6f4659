// `plan_matmul`, and the core of `GemmPlan`, whose descriptors are named tuples in `_plans.py`.

#include "bindings.hpp"
#include "tenfuse/error.hpp"
#include "tenfuse/matmul_plan.hpp"
#include "tenfuse/ops/gemm_plan.hpp"

namespace tenfuse::python {
namespace {

constexpr const char* kPlanOp = "GemmPlan";

template <class T>
T field(nb::handle object, const char* name) {
  return convert<T>(kPlanOp, object.attr(name));
}

/// A member of the enum, or its name in any case.
template <class Enum>
Enum member(nb::handle object) {
  Enum value{};
  if (nb::try_cast(object, value, /*convert=*/false)) return value;
  const nb::object wanted = nb::str(object).attr("replace")("_", "").attr("lower")();
  std::string choices;
  for (nb::handle each : nb::type<Enum>()) {
    if (each.attr("name").attr("lower")().equal(wanted)) return nb::cast<Enum>(each);
    choices += (choices.empty() ? "" : ", ") + nb::cast<std::string>(each.attr("name"));
  }
  throw InvalidArgument(std::string("GemmPlan: ") + nb::repr(object).c_str() + " is none of " +
                        choices);
}

GemmDescriptor descriptor_in(nb::handle given) {
  GemmDescriptor descriptor{.m = field<int64_t>(given, "m"),
                            .n = field<int64_t>(given, "n"),
                            .k = field<int64_t>(given, "k"),
                            .batch = field<std::optional<int64_t>>(given, "batch"),
                            .dtype = field<DType>(given, "dtype"),
                            .out_dtype = field<std::optional<DType>>(given, "out_dtype"),
                            .layout = member<LayoutSku>(given.attr("layout")),
                            .epilogue = member<EpilogueKind::Value>(given.attr("epilogue")),
                            .device = field<Device>(given, "device")};
  for (nb::handle spec : items_of(kPlanOp, given.attr("operands"))) {
    descriptor.operands.push_back({field<Shape>(spec, "shape"), field<DType>(spec, "dtype")});
  }
  return descriptor;
}

void construct_plan(GemmPlan* self, nb::handle given, const Epilogue* custom, nb::handle wishes) {
  GemmDescriptor descriptor = descriptor_in(given);
  if (custom != nullptr) descriptor.custom = *custom;
  GemmPreference preference{.allow_tf32 = field<bool>(wishes, "allow_tf32")};
  if (!wishes.attr("arch").is_none()) preference.arch = member<ArchSku>(wishes.attr("arch"));
  without_gil([&] { new (self) GemmPlan(std::move(descriptor), preference); });
}

void run_pointers(GemmPlan plan, uintptr_t a, uintptr_t b, const std::vector<uintptr_t>& operands,
                  uintptr_t out, uintptr_t stream) {
  const auto address = [](uintptr_t value) { return reinterpret_cast<void*>(value); };
  GemmPointers pointers{
      .a = address(a), .b = address(b), .out = address(out), .stream = address(stream)};
  for (const uintptr_t operand : operands) pointers.operands.push_back(address(operand));
  without_gil([&] { plan.run(pointers); });
}

/// Binds the values up to `last` under the library's names for them.
template <class Enum>
nb::enum_<Enum> bind_enum(nb::module_& module, const char* title, Enum last, const char* doc) {
  nb::enum_<Enum> bound(module, title, doc);
  for (int i = 0; i <= static_cast<int>(last); ++i) bound.value(name(Enum(i)).data(), Enum(i));
  return bound;
}

void bind_enums(nb::module_& module) {
  bind_enum(module, "LayoutSku", LayoutSku::Ccr,
            "Row-major (r) or column-major (c) for A, B and the output. `linear` is Rcr.");
  bind_enum(module, "ArchSku", ArchSku::Sm90a,
            "A family of CUDA kernels. Each runs on newer GPUs too, but for Sm90a.");
  using Kind = EpilogueKind;
  bind_enum(module, "EpilogueKind", Kind::Custom, "What follows the GEMM.")
      .def(
          "requires_bias", [](Kind::Value kind) { return Kind(kind).requires_bias(); },
          "Whether a run takes a bias.")
      .def(
          "activation", [](Kind::Value kind) { return name(Kind(kind).activation()); },
          "The activation's name, or \"none\".");
}

}  // namespace

void bind_plans(nb::module_& module) {
  bind_enums(module);
  define(
      module, "_plan_matmul", +[](const Shape& a, const Shape& b) {
        const MatmulPlan plan = plan_matmul(a, b);
        return std::tuple(plan.batch_shape, plan.batch, plan.m, plan.k, plan.n,
                          plan.a_batch_strides, plan.b_batch_strides, plan.out_shape);
      });
  // Each call works on a copy of the handle, which `pack_weight` in another thread may replace.
  nb::class_<GemmPlan>(module, "_GemmPlan")
      .def("__init__", &construct_plan, "descriptor"_a, "custom"_a.none(), "preference"_a)
      .def("sku",
           [](const GemmPlan& plan) {
             const GemmSku sku = plan.sku();
             return std::tuple(sku.layout, sku.arch, sku.target, EpilogueKind::Value(sku.epilogue),
                               std::tuple(sku.tile.m, sku.tile.n, sku.tile.k), sku.reason);
           })
      .def("pack_weight",
           [](GemmPlan& plan, Given<Tensor> b) {
             GemmPlan packed = plan;
             without_gil([&, b = b.as(kPlanOp)] { packed.pack_weight(b); });
             plan = packed;
           })
      .def(
          "run",
          [](GemmPlan plan, Given<Tensor> a, Given<Tensor> b, Given<std::vector<Tensor>> operands) {
            return without_gil([&, a = a.as(kPlanOp), b = b.as(kPlanOp),
                                list = operands.as(kPlanOp)] { return plan.run(a, b, list); });
          },
          "a"_a, "b"_a.none(), "operands"_a)
      .def("run_pointers", &run_pointers);
}

}  // namespace tenfuse::python
