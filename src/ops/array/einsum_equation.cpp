#include "ops/array/einsum_equation.hpp"

#include <algorithm>
#include <array>
#include <optional>

#include "core/fail.hpp"

namespace tenfuse {
namespace {

constexpr std::string_view kLetters = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz";
static_assert(kLetters.size() + kMaxRank == kLabelCount);

template <class... Parts>
[[noreturn]] void invalid(const Parts&... parts) {
  fail<InvalidArgument>("einsum", parts...);
}

/// The subscripts of an operand or of the result, as they are written.
struct Written {
  std::vector<int64_t> letters;
  /// How many letters stand before the ellipsis.
  std::optional<int64_t> ellipsis;

  /// With the ellipsis as `count` axes.
  Shape labels(int64_t count) const {
    if (std::ssize(letters) + count > kMaxRank)
      invalid("the result has more than ", kMaxRank, " axes");
    Shape all = letters;
    for (int64_t i = 1; i <= count; ++i) all.insert(ellipsis.value_or(0), kLabelCount - i);
    return all;
  }
};

struct WrittenEquation {
  std::vector<Written> operands{1};
  std::optional<Written> result;
};

WrittenEquation read(std::string_view text) {
  WrittenEquation equation;
  for (size_t at = 0; at < text.size(); ++at) {
    Written& current = equation.result ? *equation.result : equation.operands.back();
    const size_t letter = kLetters.find(text[at]);
    if (letter != std::string_view::npos) {
      current.letters.push_back(static_cast<int64_t>(letter));
    } else if (text.substr(at, 3) == "..." && !current.ellipsis) {
      current.ellipsis = std::ssize(current.letters);
      at += 2;
    } else if (text.substr(at, 2) == "->" && !equation.result) {
      equation.result.emplace();
      at += 1;
    } else if (text[at] == ',' && !equation.result) {
      equation.operands.emplace_back();
    } else if (text[at] != ' ') {
      invalid("the equation cannot be read at position ", at,
              "; write letters and at most one \"...\" for each operand, commas between them, and "
              "then \"->\" and the result's");
    }
  }
  return equation;
}

}  // namespace

EinsumEquation parse_einsum(std::string_view text, std::span<const int64_t> ranks) {
  const WrittenEquation written = read(text);
  if (written.operands.size() != ranks.size()) {
    invalid("the equation has subscripts for ", written.operands.size(),
            " operands, and there are ", ranks.size());
  }
  EinsumEquation equation;
  std::array<int64_t, kLabelCount> uses{};
  int64_t ellipsis_rank = 0;
  for (size_t i = 0; i < ranks.size(); ++i) {
    const Written& operand = written.operands[i];
    const int64_t unnamed = ranks[i] - std::ssize(operand.letters);
    if (unnamed < 0 || (unnamed > 0 && !operand.ellipsis)) {
      invalid("operand ", i, " has ", ranks[i], " axes, and the equation gives it ",
              operand.letters.size(), " letters");
    }
    ellipsis_rank = std::max(ellipsis_rank, unnamed);
    equation.operands.push_back(operand.labels(unnamed));
    for (const int64_t letter : operand.letters) ++uses[letter];
  }

  Written result = written.result.value_or(Written{.letters = {}, .ellipsis = 0});
  for (int64_t letter = 0; !written.result && letter < std::ssize(kLetters); ++letter) {
    if (uses[letter] == 1) result.letters.push_back(letter);
  }
  equation.result = result.labels(result.ellipsis ? ellipsis_rank : 0);
  for (const int64_t letter : result.letters) {
    if (uses[letter] == 0) invalid("the result's ", describe_label(letter), " is in no operand");
    if (std::ranges::count(result.letters, letter) > 1)
      invalid("the result has ", describe_label(letter), " more than once");
  }
  return equation;
}

std::string describe_label(int64_t label) {
  if (label >= std::ssize(kLetters)) return "an axis of the ellipsis";
  return {'\'', kLetters[label], '\''};
}

}  // namespace tenfuse
