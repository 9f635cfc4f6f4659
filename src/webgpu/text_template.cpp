#include "webgpu/text_template.hpp"

#include <algorithm>
#include <cctype>
#include <span>

#include "core/fail.hpp"

namespace tenfuse::webgpu {
namespace {

using Lines = std::span<const std::string_view>;

std::vector<std::string_view> split(std::string_view text, char separator) {
  std::vector<std::string_view> parts;
  while (!text.empty()) {
    parts.push_back(text.substr(0, text.find(separator)));
    text.remove_prefix(std::min(text.size(), parts.back().size() + 1));
  }
  return parts;
}

/// The lines that a directive governs.
struct Section {
  Lines body;
  Lines otherwise;
  Lines rest;
};

Section section_of(Lines lines) {
  size_t middle = 0;
  int depth = 0;
  for (size_t i = 0; i < lines.size(); ++i) {
    if (lines[i] == "#else") {
      if (depth == 1) middle = i;
    } else if (lines[i] != "#end") {
      if (lines[i].starts_with('#')) ++depth;
    } else if (--depth == 0) {
      if (middle == 0) return {lines.subspan(1, i - 1), {}, lines.subspan(i + 1)};
      return {lines.subspan(1, middle - 1), lines.subspan(middle + 1, i - middle - 1),
              lines.subspan(i + 1)};
    }
  }
  fail<InvalidArgument>("template", "'", lines[0], "' has no #end");
}

class Expander {
 public:
  std::string take_text() { return std::move(text_); }

  void expand(Lines lines, const Scope& scope) {
    scopes_.push_back(&scope);
    while (!lines.empty()) {
      if (lines[0].starts_with('#')) {
        const Section section = section_of(lines);
        obey(substitute(lines[0]), section);
        lines = section.rest;
      } else {
        (text_ += substitute(lines[0])) += '\n';
        lines = lines.subspan(1);
      }
    }
    scopes_.pop_back();
  }

 private:
  /// From the innermost scope that has it.
  const std::string* find_word(std::string_view name) const {
    for (auto scope = scopes_.rbegin(); scope != scopes_.rend(); ++scope) {
      const auto found = (*scope)->words.find(name);
      if (found != (*scope)->words.end()) return &found->second;
    }
    return nullptr;
  }

  const std::string& word(std::string_view name) const {
    const std::string* found = find_word(name);
    if (found == nullptr) fail<InvalidArgument>("template", "no word is named '", name, "'");
    return *found;
  }

  std::span<const Scope> list(std::string_view name) const {
    const auto& lists = scopes_.front()->lists;
    const auto found = lists.find(name);
    return found == lists.end() ? std::span<const Scope>() : found->second;
  }

  std::string substitute(std::string_view line) const {
    std::string result;
    for (size_t mark = line.find('$'); mark != std::string_view::npos; mark = line.find('$')) {
      result += line.substr(0, mark);
      const size_t braces = line.substr(mark).starts_with("${") ? 1 : 0;
      line.remove_prefix(mark + 1 + braces);
      const size_t length =
          std::ranges::find_if(line, [](unsigned char c) { return !std::isalnum(c) && c != '_'; }) -
          line.begin();
      result += word(line.substr(0, length));
      line.remove_prefix(std::min(line.size(), length + braces));
    }
    return result += line;
  }

  std::vector<std::string> loop_values(Lines range) const {
    if (range.size() > 1) return {range.begin(), range.end()};
    const bool is_number = std::isdigit(static_cast<unsigned char>(range[0][0])) != 0;
    std::vector<std::string> values(std::stoul(is_number ? std::string(range[0]) : word(range[0])));
    for (size_t i = 0; i < values.size(); ++i) values[i] = std::to_string(i);
    return values;
  }

  void obey(const std::string& directive, const Section& section) {
    const std::vector<std::string_view> parts = split(directive, ' ');
    if (parts[0] == "#if" && parts.size() == 2) {
      const std::string* value = find_word(parts[1]);
      const bool holds = value != nullptr ? *value != "0" : !list(parts[1]).empty();
      expand(holds ? section.body : section.otherwise, {});
    } else if (parts[0] == "#each" && parts.size() == 2) {
      for (const Scope& entry : list(parts[1])) expand(section.body, entry);
    } else if (parts[0] == "#for" && parts.size() >= 4) {
      for (const std::string& value : loop_values(Lines(parts).subspan(3))) {
        expand(section.body, {.words = {{std::string(parts[1]), value}}});
      }
    } else {
      fail<InvalidArgument>("template", "'", directive, "' is not a directive");
    }
  }

  std::vector<const Scope*> scopes_;
  std::string text_;
};

}  // namespace

std::string expand(std::string_view text, const Scope& scope) {
  Expander expander;
  expander.expand(split(text, '\n'), scope);
  return expander.take_text();
}

}  // namespace tenfuse::webgpu
