// The input is a count of operands, that many ranks, and an equation.

#include <algorithm>
#include <cstdlib>

#include "ops/array/einsum_equation.hpp"
#include "tenfuse/error.hpp"

using namespace tenfuse;

namespace {

bool is_valid(const EinsumEquation& equation, const std::vector<int64_t>& ranks) {
  std::vector<int64_t> labels;
  if (equation.operands.size() != ranks.size()) return false;
  for (size_t i = 0; i < ranks.size(); ++i) {
    if (equation.operands[i].size() != ranks[i]) return false;
    labels.insert(labels.end(), equation.operands[i].begin(), equation.operands[i].end());
  }
  const auto is_label = [](int64_t label) { return label >= 0 && label < kLabelCount; };
  const auto is_result = [&](int64_t label) {
    return std::ranges::count(labels, label) > 0 && std::ranges::count(equation.result, label) == 1;
  };
  return std::ranges::all_of(labels, is_label) && std::ranges::all_of(equation.result, is_result);
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  if (size == 0 || data[0] >= size) return 0;
  std::vector<int64_t> ranks(data + 1, data + 1 + data[0]);
  for (int64_t& rank : ranks) rank %= kMaxRank + 1;
  const std::string_view input(reinterpret_cast<const char*>(data), size);
  try {
    if (!is_valid(parse_einsum(input.substr(1 + ranks.size()), ranks), ranks)) std::abort();
  } catch (const InvalidArgument&) {
  }
  return 0;
}
