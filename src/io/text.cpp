#include "io/text.hpp"

#include <nlohmann/json.hpp>
#include <set>
#include <vector>

#include "io/reject.hpp"

namespace tenfuse::io {
namespace {

using nlohmann::json;

/// Refuses a repeated key, which JSON would drop silently, and nesting that no header has. It is a
/// pass of its own because the parser's filter takes quadratic time in the number of tensors.
class Inspector final : public json::json_sax_t {
 public:
  explicit Inspector(const char* subject) : subject_(subject) {}

  bool null() override { return true; }
  bool boolean(bool /*value*/) override { return true; }
  bool number_integer(number_integer_t /*value*/) override { return true; }
  bool number_unsigned(number_unsigned_t /*value*/) override { return true; }
  bool number_float(number_float_t /*value*/, const string_t& /*text*/) override { return true; }
  bool string(string_t& /*value*/) override { return true; }
  bool binary(binary_t& /*value*/) override { return true; }
  bool start_object(size_t /*size*/) override { return enter(); }
  bool end_object() override { return leave(); }
  bool start_array(size_t /*size*/) override { return enter(); }
  bool end_array() override { return leave(); }

  bool key(string_t& name) override {
    if (!keys_.back().insert(name).second) reject(subject_, " names ", in_quotes(name), " twice");
    return true;
  }

  bool parse_error(size_t position, const std::string& /*token*/,
                   const json::exception& /*error*/) override {
    reject(subject_, " is not valid JSON at byte ", position);
  }

 private:
  static constexpr size_t kMaxDepth = 8;

  bool enter() {
    if (keys_.size() == kMaxDepth) reject(subject_, " is nested too deeply");
    keys_.emplace_back();
    return true;
  }

  bool leave() {
    keys_.pop_back();
    return true;
  }

  const char* subject_;
  std::vector<std::set<std::string>> keys_;
};

}  // namespace

bool is_utf8(std::string_view text) {
  try {
    return !json(text).dump().empty();
  } catch (const json::type_error&) {
    return false;
  }
}

std::string in_quotes(std::string_view text) {
  constexpr size_t kLongest = 200;
  return json(text.substr(0, kLongest)).dump(-1, ' ', false, json::error_handler_t::replace) +
         (text.size() > kLongest ? "..." : "");
}

json parse_json_object(std::string_view text, const char* subject) {
  // The parser would take a zero byte for the end.
  if (const size_t zero = text.find('\0'); zero != std::string_view::npos) {
    reject(subject, " is not valid JSON at byte ", zero + 1);
  }
  Inspector inspector(subject);
  json::sax_parse(text, &inspector);
  json root = json::parse(text);
  if (!root.is_object()) reject(subject, " is not a JSON object");
  return root;
}

std::string format_json(const json& value, int indent) {
  constexpr int64_t kRoomForPadding = 64;
  try {
    std::string text = value.dump(indent);
    if (std::ssize(text) > kMaxHeaderBytes - kRoomForPadding) {
      fail<InvalidArgument>("save", "the names and metadata take ", text.size(),
                            " bytes; the limit is ", kMaxHeaderBytes);
    }
    return text;
  } catch (const json::type_error&) {
    fail<InvalidArgument>("save", "names and metadata must be UTF-8");
  }
}

}  // namespace tenfuse::io
