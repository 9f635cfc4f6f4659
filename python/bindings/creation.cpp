// The functions that make new tensors, random ones included.

#include "tenfuse/ops/creation.hpp"
#include "bindings.hpp"
#include "tenfuse/error.hpp"

namespace tenfuse::python {
namespace {

using MaybeDType = std::optional<DType>;

template <auto Create>
Tensor filled(const Shape& shape, MaybeDType dtype, Device device, bool requires_grad) {
  return Create(shape, {dtype, device, requires_grad});
}

template <auto Draw, class Size>
Tensor drawn(Size size, const Generator& generator, MaybeDType dtype, Device device,
             bool requires_grad) {
  return Draw(size, {dtype, device, requires_grad}, generator);
}

TensorOptions options_like(const Tensor& x, MaybeDType dtype, std::optional<Device> device,
                           bool requires_grad) {
  return {dtype.value_or(x.dtype()), device.value_or(x.device()), requires_grad};
}

template <auto Create>
Tensor filled_like(const Tensor& x, MaybeDType dtype, std::optional<Device> device,
                   bool requires_grad) {
  return Create(x.shape(), options_like(x, dtype, device, requires_grad));
}

Tensor from_bytes(const nb::bytes& data, Given<DType> given_dtype, Given<Shape> given_shape) {
  const DType dtype = given_dtype.as("unpickle");
  const Shape shape = given_shape.as("unpickle");
  const auto bytes = static_cast<int64_t>(data.size());
  if (bytes % itemsize(dtype) != 0 || bytes / itemsize(dtype) != shape.numel()) {
    throw FormatError("unpickle: the data does not have the size of the tensor's shape");
  }
  return from_host(data.data(), dtype, shape);
}

uint64_t seed_in(const char* op, nb::handle seed) {
  if (!PyIndex_Check(seed.ptr())) wrong_type(op, "an integer", seed);
  return PyLong_AsUnsignedLongLongMask(nb::int_(seed).ptr());
}

void bind_generator(nb::module_& module) {
  nb::class_<Generator>(module, "Generator",
                        "A seeded stream of random numbers. The values depend on the seed and on\n"
                        "the sizes drawn so far, not on the thread count.")
      .def(
          "__init__",
          [](Generator* self, Given<int64_t> seed) {
            new (self) Generator(seed_in("Generator", seed.object));
          },
          "seed"_a)
      .def(
          "manual_seed",
          [](const Generator& self, Given<int64_t> seed) {
            self.manual_seed(seed_in("manual_seed", seed.object));
          },
          "seed"_a, "Starts the stream of `seed` from its beginning.")
      .def("__getstate__",
           [](const Generator& self) { return std::tuple(self.seed(), self.advance(0)); })
      .def("__setstate__",
           [](Generator* self, const std::tuple<uint64_t, uint64_t>& state) {
             new (self) Generator(std::get<0>(state));
             self->advance(std::get<1>(state));
           })
      .def_prop_ro("seed", &Generator::seed, "The latest seed.")
      .def("advance", &Generator::advance, "count"_a,
           "Takes `count` counters from the stream, and returns the first.");
  module.def("default_generator", &default_generator, nb::rv_policy::copy,
             "The stream that is used where none is given. Its seed starts as 0.");
  module.def(
      "manual_seed", [](Given<int64_t> seed) { manual_seed(seed_in("manual_seed", seed.object)); },
      "seed"_a, "Seeds the default generator.");
}

}  // namespace

void bind_creation(nb::module_& module) {
  bind_generator(module);
  const auto creation = [&](const char* op, auto function, const char* doc, const auto&... first) {
    define(module, op, function, first..., "dtype"_a = nb::none(), "device"_a = nb::none(),
           "requires_grad"_a = false, doc);
  };
  creation("empty", &filled<empty>, "A contiguous tensor whose values are unspecified.", "shape"_a,
           nb::kw_only());
  creation("zeros", &filled<zeros>, "A tensor of zeros.", "shape"_a, nb::kw_only());
  creation("ones", &filled<ones>, "A tensor of ones.", "shape"_a, nb::kw_only());
  creation(
      "full",
      +[](const Shape& shape, Scalar value, MaybeDType dtype, Device device, bool requires_grad) {
        return full(shape, value, {dtype, device, requires_grad});
      },
      "A tensor of one value. The dtype defaults to float32, int64 or bool, by its kind.",
      "shape"_a, "fill_value"_a, nb::kw_only());
  creation(
      "arange",
      +[](Scalar start, std::optional<Scalar> stop, Scalar step, MaybeDType dtype, Device device,
          bool requires_grad) {
        return arange(stop ? start : 0, stop.value_or(start), step, {dtype, device, requires_grad});
      },
      "start, start + step, ... short of `stop`: int64 if all three are integers, else float32.\n"
      "A lone argument is `stop`.",
      "start"_a, "stop"_a = nb::none(), "step"_a = 1, nb::kw_only());
  const auto generator = "generator"_a = nb::none();
  creation("rand", &drawn<tenfuse::rand, Shape>, "Uniform in [0, 1).", "shape"_a, nb::kw_only(),
           generator);
  creation("randn", &drawn<randn, Shape>, "Standard normal.", "shape"_a, nb::kw_only(), generator);
  creation("randperm", &drawn<randperm, int64_t>, "0, ..., n - 1 in a random order; int64.", "n"_a,
           nb::kw_only(), generator);

  creation("empty_like", &filled_like<empty>,
           "`empty`, of the shape of `x`, and by default of its dtype and device.", "x"_a,
           nb::kw_only());
  creation("zeros_like", &filled_like<zeros>, "As `empty_like`, of zeros.", "x"_a, nb::kw_only());
  creation("ones_like", &filled_like<ones>, "As `empty_like`, of ones.", "x"_a, nb::kw_only());
  creation(
      "full_like",
      +[](const Tensor& x, Scalar value, MaybeDType dtype, std::optional<Device> device,
          bool requires_grad) {
        return full(x.shape(), value, options_like(x, dtype, device, requires_grad));
      },
      "As `empty_like`, of one value.", "x"_a, "fill_value"_a, nb::kw_only());
  module.def("_from_bytes", &from_bytes);
}

}  // namespace tenfuse::python
