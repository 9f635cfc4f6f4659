#include "io/npy_header.hpp"

#include <algorithm>
#include <charconv>
#include <optional>

#include "core/arithmetic.hpp"
#include "io/reject.hpp"
#include "io/text.hpp"

namespace tenfuse::io::npy {
namespace {

constexpr int64_t kMaxDictBytes = 65'535;
constexpr int64_t kDataAlignment = 64;

/// Reads the few Python literals that a header has.
class Literals {
 public:
  explicit Literals(std::string_view text) : text_(text) {}

  bool accept(std::string_view token) {
    skip_space();
    const bool found = rest().starts_with(token);
    if (found) position_ += token.size();
    return found;
  }

  void expect(std::string_view token) {
    if (!accept(token)) expected(token);
  }

  void expect_end() {
    skip_space();
    if (!rest().empty()) expected("its end");
  }

  /// Calls `item` for each entry between the brackets. A comma may follow the last.
  template <class Item>
  void list(std::string_view open, std::string_view close, const Item& item) {
    expect(open);
    while (!accept(close)) {
      item();
      if (!accept(",")) return expect(close);
    }
  }

  std::string_view string() {
    const char quote = accept("'") ? '\'' : accept("\"") ? '"' : '\0';
    const size_t length = rest().find(quote);
    if (quote == '\0' || length == std::string_view::npos) expected("a string");
    const std::string_view value = rest().substr(0, length);
    position_ += length + 1;
    return value;
  }

  bool boolean() {
    if (accept("True")) return true;
    if (!accept("False")) expected("True or False");
    return false;
  }

  int64_t integer() {
    skip_space();
    int64_t value = 0;
    const auto [end, error] = std::from_chars(rest().data(), text_.data() + text_.size(), value);
    if (error != std::errc()) expected("a size below 2^63");
    position_ = end - text_.data();
    accept("L");  // Python 2 wrote long integers so.
    return value;
  }

 private:
  std::string_view rest() const { return text_.substr(position_); }

  void skip_space() {
    position_ = std::min(text_.find_first_not_of(" \t\r\n", position_), text_.size());
  }

  [[noreturn]] void expected(std::string_view what) const {
    reject("its header is damaged: expected ", what, " at byte ", position_);
  }

  std::string_view text_;
  size_t position_ = 0;
};

const ElementType& type_of(std::string_view description) {
  std::string_view code = description;
  if (code.find_first_of("<>|=") == 0) code.remove_prefix(1);
  if (const ElementType* type = find_element_type(&ElementType::numpy_name, code)) return *type;
  if (code.starts_with('O')) {
    throw UnsupportedEntry(
        "it holds Python objects as a pickle, which can run code and is never loaded");
  }
  const char* kind = code.starts_with('c')           ? " (complex numbers)"
                     : code.find_first_of("SU") == 0 ? " (text)"
                     : code.find_first_of("Mm") == 0 ? " (dates or times)"
                     : code.starts_with('V') ? " (raw bytes, as NumPy stores bfloat16 and float8)"
                                             : "";
  throw UnsupportedEntry(concat("it has the unsupported dtype ", in_quotes(description), kind,
                                "; convert it with the program that wrote it"));
}

Header parse_dict(std::string_view text) {
  Literals literals(text);
  std::optional<std::string_view> description;
  std::optional<bool> fortran_order;
  std::optional<std::vector<int64_t>> sizes;
  literals.list("{", "}", [&] {
    const std::string_view key = literals.string();
    literals.expect(":");
    if (key == "descr" && !description) {
      if (literals.accept("[")) {
        throw UnsupportedEntry("it has a structured dtype; save each field as an array");
      }
      description = literals.string();
    } else if (key == "fortran_order" && !fortran_order) {
      fortran_order = literals.boolean();
    } else if (key == "shape" && !sizes) {
      sizes.emplace();
      literals.list("(", ")", [&] { sizes->push_back(literals.integer()); });
    } else {
      reject("its header has the unknown or repeated key ", in_quotes(key));
    }
  });
  literals.expect_end();
  if (!description || !fortran_order || !sizes) {
    reject("its header lacks descr, fortran_order or shape");
  }
  return {{&type_of(*description), checked_shape(*sizes), description->starts_with('>')},
          *fortran_order};
}

}  // namespace

std::string format_header(DType dtype, const Shape& shape) {
  std::string sizes;
  for (const int64_t size : shape) sizes += concat(sizes.empty() ? "" : ", ", size);
  std::string dict =
      concat("{'descr': '", itemsize(dtype) == 1 ? '|' : '<', element_type(dtype).numpy_name,
             "', 'fortran_order': False, 'shape': (", sizes, shape.size() == 1 ? "," : "", "), }");
  constexpr int64_t kPrefixBytes = std::ssize(kMagic) + 4;
  const int64_t length =
      round_up(kPrefixBytes + std::ssize(dict) + 1, kDataAlignment) - kPrefixBytes;
  dict.resize(length - 1, ' ');
  return concat(kMagic, '\1', '\0', static_cast<char>(length), static_cast<char>(length >> 8), dict,
                '\n');
}

Header read_header(const Read& read, int64_t file_bytes) {
  int64_t left = file_bytes;
  const auto next = [&](int64_t bytes) {
    if (bytes > left) {
      reject("it is truncated: its header needs ", bytes, " more bytes, but ", left, " are left");
    }
    std::string text(bytes, '\0');
    read(text.data(), bytes);
    left -= bytes;
    return text;
  };
  if (left < std::ssize(kMagic) || next(std::ssize(kMagic)) != kMagic) {
    throw UnsupportedEntry("it does not start as an .npy file does");
  }
  const std::string version = next(2);
  if (version[0] < 1 || version[0] > 3 || version[1] != 0) {
    reject("it is of version ", int{version[0]}, '.', int{version[1]}, "; 1.0 to 3.0 are known");
  }
  uint32_t length = 0;
  next(version[0] == 1 ? 2 : 4).copy(reinterpret_cast<char*>(&length), sizeof(length));
  if (length > kMaxDictBytes) {
    reject("its header claims ", length, " bytes; the limit is ", kMaxDictBytes);
  }
  Header header = parse_dict(next(length));
  if (header.array.bytes() > left) {
    reject("it is truncated: the shape ", header.array.shape, " takes ", header.array.bytes(),
           " bytes, but ", left, " follow the header");
  }
  header.trailing_bytes = left - header.array.bytes();
  return header;
}

}  // namespace tenfuse::io::npy
