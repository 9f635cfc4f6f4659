#include "tenfuse/quant_format.hpp"

#include "core/block_layout.hpp"
#include "core/names.hpp"

namespace tenfuse {

std::string_view name(QuantFormat format) { return layout_of(format).name; }

QuantFormat parse_quant_format(std::string_view text) {
  return parse_name<QuantFormat>("format", text, kAllQuantFormats);
}

int64_t block_size(QuantFormat format) { return layout_of(format).size; }
int64_t block_bytes(QuantFormat format) { return layout_of(format).bytes; }

}  // namespace tenfuse
