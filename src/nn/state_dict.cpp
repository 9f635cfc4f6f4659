#include "nn/state_dict.hpp"

#include "ops/core/check.hpp"
#include "ops/core/quantized.hpp"
#include "tenfuse/autograd.hpp"
#include "tenfuse/ops/copy.hpp"

namespace tenfuse::nn {
namespace {

constexpr const char* kOp = "load_state_dict";

/// The first few, in quotes.
std::string quoted(const std::vector<std::string>& keys) {
  constexpr size_t kShown = 5;
  std::string text;
  for (size_t i = 0; i < keys.size() && i < kShown; ++i)
    text += concat(i == 0 ? "" : ", ", '"', keys[i], '"');
  return keys.size() > kShown ? concat(text, " and ", keys.size() - kShown, " more") : text;
}

void refuse(const char* owner, const IncompatibleKeys& keys) {
  const auto& [missing, unexpected] = keys;
  std::string text;
  if (missing.size() == 1) text = concat("the key ", quoted(missing), " is missing");
  if (missing.size() > 1) text = concat("the keys ", quoted(missing), " are missing");
  if (!unexpected.empty()) {
    text += concat(text.empty() ? "the " : "; the ", owner, " has no key ", quoted(unexpected));
  }
  if (!text.empty()) fail<InvalidArgument>(kOp, text);
}

}  // namespace

IncompatibleKeys copy_state(const char* owner, const StateDict& own, const StateDict& given,
                            bool strict) {
  IncompatibleKeys keys;
  std::vector<std::pair<Tensor, Tensor>> copies;
  for (const auto& [key, target] : own) {
    const auto found = given.find(key);
    if (found == given.end() || !found->second.defined()) {
      keys.missing_keys.push_back(key);
      continue;
    }
    check_same_shape(kOp, concat('"', key, '"').c_str(), found->second, target.shape());
    if (is_quantized(target)) {
      fail<DTypeMismatch>(kOp, '"', key, "\" is quantized in the ", owner,
                          ", and its new value is not; call quantize on that");
    }
    check_writable_tensor(concat(kOp, ": \"", key, '"').c_str(), target);
    copies.emplace_back(target, found->second);
  }
  for (const auto& [key, value] : given) {
    if (!own.contains(key)) keys.unexpected_keys.push_back(key);
  }
  if (strict) refuse(owner, keys);
  const auto guard = no_grad();
  for (const auto& [target, source] : copies) assign(target, dequantized(source));
  return keys;
}

}  // namespace tenfuse::nn
