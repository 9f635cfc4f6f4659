// What `_quantized.py` and `gguf.py` are made of. A quantized Tensor never leaves those two.

#include "tenfuse/quantized.hpp"

#include "bindings.hpp"
#include "tenfuse/error.hpp"
#include "tenfuse/gguf.hpp"

namespace tenfuse::python {
namespace {

using GgufVariant = GgufValue::variant;

// A value crosses as the pair (type's number, value), and an array's value as (its items' type's
// number, their values). A string crosses as bytes.

nb::object bare_value(const GgufValue& value) {
  const auto convert_any = []<class T>(const T& own) -> nb::object {
    if constexpr (std::is_same_v<T, GgufArray>) {
      nb::list items;
      for (const GgufValue& item : own.items) items.append(bare_value(item));
      return nb::make_tuple(static_cast<int>(own.type), items);
    } else if constexpr (std::is_same_v<T, std::string>) {
      return nb::bytes(own.data(), own.size());
    } else {
      return nb::cast(own);
    }
  };
  return std::visit(convert_any, static_cast<const GgufVariant&>(value));
}

template <size_t kIndex = 0>
GgufValue gguf_value(size_t type, nb::handle value) {
  using T = std::variant_alternative_t<kIndex, GgufVariant>;
  if constexpr (kIndex + 1 < std::variant_size_v<GgufVariant>) {
    if (type != kIndex) return gguf_value<kIndex + 1>(type, value);
  }
  if constexpr (std::is_same_v<T, GgufArray>) {
    const auto item_type = nb::cast<size_t>(value[0]);
    GgufArray array{static_cast<GgufType>(item_type), {}};
    for (nb::handle item : nb::cast<nb::list>(value[1]))
      array.items.push_back(gguf_value(item_type, item));
    return array;
  } else if constexpr (std::is_same_v<T, std::string>) {
    const auto bytes = nb::cast<nb::bytes>(value);
    return std::string(bytes.c_str(), bytes.size());
  } else {
    return nb::cast<T>(value);
  }
}

nb::any gguf_metadata(Given<Path> given) {
  const auto metadata =
      without_gil([path = given.as("load")] { return load_gguf_metadata(path.text); });
  if (!metadata) return nb::borrow<nb::any>(nb::none());
  nb::list entries;
  for (const auto& [key, value] : *metadata)
    entries.append(nb::make_tuple(bare_value(key), value.index(), bare_value(value)));
  return nb::borrow<nb::any>(entries);
}

using Tuples = nb::typed<nb::list, nb::object>;

void save_as_gguf(Given<Path> path, const Tuples& tensors, const Tuples& entries) {
  NamedTensors named;
  for (nb::handle pair : tensors)
    named.emplace_back(convert<std::string>("save", pair[0]), convert<Tensor>("save", pair[1]));
  GgufMetadata metadata;
  for (nb::handle entry : entries) {
    const GgufValue key = gguf_value(static_cast<size_t>(GgufType::String), entry[0]);
    metadata[std::get<std::string>(key)] = gguf_value(nb::cast<size_t>(entry[1]), entry[2]);
  }
  without_gil([&, text = path.as("save").text] { save_gguf(text, named, metadata); });
}

}  // namespace

void bind_quantized(nb::module_& module) {
  module.def(
      "_quantize",
      [](Given<Tensor> weight, Given<std::string> format) {
        return without_gil([x = weight.as("quantize"), text = format.as("quantize")]() -> Tensor {
          return quantize(x, parse_quant_format(text));
        });
      },
      "weight"_a.none(), "format"_a.none());
  module.def("_from_blocks", [](const Tensor& blocks, Given<std::string> format) -> Tensor {
    return QuantizedTensor(blocks, parse_quant_format(format.as("QuantizedTensor")));
  });
  module.def("_dequantize", [](const Tensor& x, Given<DType> dtype) {
    return without_gil(
        [x, own = dtype.as("dequantize")] { return QuantizedTensor(x).dequantize(own); });
  });
  module.def("_quantized_block", [](Given<std::string> format) {
    const QuantFormat own = parse_quant_format(format.as("QuantizedTensor"));
    return std::tuple(block_size(own), block_bytes(own));
  });
  module.def("_quantized_parts", [](const Tensor& x) {
    const QuantizedTensor own(x);
    return std::tuple(own.blocks(), name(own.format()), own.is_transposed());
  });
  module.def("_load_gguf_metadata", &gguf_metadata);
  module.def("_save_gguf", &save_as_gguf);
}

}  // namespace tenfuse::python
