#include <algorithm>
#include <cmath>
#include <iomanip>

#include "core/fail.hpp"
#include "tenfuse/ops/views.hpp"

namespace tenfuse {
namespace {

constexpr int64_t kMostInFull = 1000;
constexpr int64_t kEdgeItems = 3;
constexpr size_t kLineWidth = 88;
constexpr std::string_view kPrefix = "tensor(";

/// The elements that are printed: all, or the first and last few along each long axis.
struct Excerpt {
  Shape shape;
  /// Per axis, whether its middle is left out.
  std::vector<bool> abridged;
  std::vector<Scalar> values;
};

void read_rows(const Tensor& x, Excerpt& excerpt, int64_t axis) {
  if (std::find(excerpt.abridged.begin() + axis, excerpt.abridged.end(), true) ==
      excerpt.abridged.end()) {
    std::vector<std::byte> bytes(x.size() * itemsize(x.dtype()));
    x.copy_to_host(bytes.data(), x.dtype());
    for (int64_t i = 0; i < x.size(); ++i) {
      excerpt.values.push_back(Scalar::load(&bytes[i * itemsize(x.dtype())], x.dtype()));
    }
    return;
  }
  const int64_t shown = excerpt.shape[axis];
  for (int64_t i = 0; i < shown; ++i) {
    read_rows(select(x, 0, excerpt.abridged[axis] && i >= shown / 2 ? i - shown : i), excerpt,
              axis + 1);
  }
}

Excerpt excerpt_of(const Tensor& x) {
  Excerpt excerpt{x.shape(), std::vector<bool>(x.ndim()), {}};
  // With many axes, even the edges are too much, so the outer ones show fewer.
  int64_t inner = 1;
  for (int64_t axis = x.ndim() - 1; axis >= 0 && x.size() > kMostInFull; --axis) {
    const int64_t most = inner > kMostInFull / 10 ? 2 : 2 * kEdgeItems;
    excerpt.abridged[axis] = x.shape()[axis] > most;
    excerpt.shape[axis] = std::min(x.shape()[axis], most);
    inner *= excerpt.shape[axis];
  }
  read_rows(x.detach(), excerpt, 0);
  return excerpt;
}

/// The values in one notation and one width.
std::vector<std::string> format_values(const std::vector<Scalar>& values) {
  bool whole = true;
  bool extreme = false;
  for (const Scalar& value : values) {
    const double size = std::fabs(value.to_double());
    if (!std::isfinite(size) || size == 0) continue;
    whole &= size == std::trunc(size);
    extreme |= size >= 1e8 || size < 1e-3;
  }
  std::vector<std::string> texts;
  size_t width = 0;
  for (const Scalar& value : values) {
    const double real = value.to_double();
    if (!is_floating(value.dtype()) || !std::isfinite(real)) {
      texts.push_back(std::isnan(real) ? "nan" : concat(value));
    } else if (extreme) {
      texts.push_back(concat(std::scientific, std::setprecision(4), real));
    } else {
      texts.push_back(concat(std::fixed, std::showpoint, std::setprecision(whole ? 0 : 4), real));
    }
    width = std::max(width, texts.back().size());
  }
  for (std::string& text : texts) text.insert(0, width - text.size(), ' ');
  return texts;
}

void append_axis(std::string& text, const Excerpt& excerpt, int64_t axis,
                 const std::string*& next) {
  const int64_t rank = excerpt.shape.size();
  if (axis == rank) {
    text += *next++;
    return;
  }
  const auto separate = [&] {
    const size_t column = text.size() - (text.rfind('\n') + 1);
    const int64_t breaks = axis + 1 < rank ? std::min<int64_t>(rank - axis - 1, 2)
                                           : column + next->size() + 3 > kLineWidth;
    text += ',' + (breaks == 0
                       ? " "
                       : std::string(breaks, '\n') + std::string(kPrefix.size() + axis + 1, ' '));
  };
  text += '[';
  for (int64_t i = 0; i < excerpt.shape[axis]; ++i) {
    if (i > 0) separate();
    if (excerpt.abridged[axis] && i == excerpt.shape[axis] / 2) {
      text += "...";
      separate();
    }
    append_axis(text, excerpt, axis + 1, next);
  }
  text += ']';
}

}  // namespace

std::string to_string(const Tensor& tensor) {
  if (!tensor.defined()) return "tensor(undefined)";
  std::string text(kPrefix);
  if (tensor.size() == 0) {
    text += "[]";
  } else {
    const Excerpt excerpt = excerpt_of(tensor);
    const std::vector<std::string> texts = format_values(excerpt.values);
    const std::string* next = texts.data();
    append_axis(text, excerpt, 0, next);
  }
  if (tensor.size() == 0 || tensor.size() > kMostInFull) text += concat(", shape=", tensor.shape());
  text += concat(", dtype=", tensor.dtype());
  if (!tensor.device().is_cpu()) text += concat(", device=", tensor.device());
  return text + (tensor.requires_grad() ? ", requires_grad=true)" : ")");
}

std::ostream& operator<<(std::ostream& stream, const Tensor& tensor) {
  return stream << to_string(tensor);
}

}  // namespace tenfuse
