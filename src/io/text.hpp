#pragma once

#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>

namespace tenfuse::io {

bool is_utf8(std::string_view text);
/// For a message: in quotes, with control characters escaped, and cut short if it is long.
std::string in_quotes(std::string_view text);

/// Throws FormatError about `subject`, such as "its header", also for a repeated key.
nlohmann::json parse_json_object(std::string_view text, const char* subject);
/// Throws InvalidArgument for a string that is not UTF-8, or a result too long to be read back.
std::string format_json(const nlohmann::json& value, int indent = -1);

}  // namespace tenfuse::io
