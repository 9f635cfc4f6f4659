#include "tenfuse/dtype.hpp"

#include "core/names.hpp"

namespace tenfuse {

std::string_view name(DType dtype) {
  constexpr std::array<std::string_view, kAllDTypes.size()> kNames = {
      "float64", "float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2",
      "int64",   "int32",   "int8",    "uint8",    "bool"};
  return kNames.at(static_cast<size_t>(dtype));
}

DType parse_dtype(std::string_view text) { return parse_name<DType>("dtype", text, kAllDTypes); }

DType promote_types(DType a, DType b) {
  if (a == b || b == DType::Bool) return a;
  if (a == DType::Bool) return b;
  if (is_floating(a) != is_floating(b)) return is_floating(a) ? a : b;
  if (itemsize(a) != itemsize(b)) return itemsize(a) > itemsize(b) ? a : b;
  // Neither holds the other. PyTorch has int16 for int8 with uint8; int32 is the next that we have.
  return compute_type(a);
}

std::ostream& operator<<(std::ostream& stream, DType dtype) { return stream << name(dtype); }

}  // namespace tenfuse
