#include "expr/activation.hpp"

#include <string>
#include <unordered_map>

#include "core/append_only_list.hpp"
#include "core/fail.hpp"
#include "expr/node.hpp"
#include "expr/slopes.hpp"
#include "tenfuse/program.hpp"

namespace tenfuse {
namespace {

constexpr const char* kOp = "activation";
/// Leaves a kernel room for the numbers of the call itself.
constexpr size_t kMostNumbers = kMaxScalars - 2;

/// Equal for expressions that compute the same by the same steps.
std::string structure_of(const Expr& root) {
  std::string text;
  std::unordered_map<const ExprNode*, size_t> places;
  for_each_node({&root, 1}, [&](const ExprNode& node) {
    places.emplace(&node, places.size());
    text.append({static_cast<char>(node.kind), static_cast<char>(node.unary),
                 static_cast<char>(node.binary), static_cast<char>(node.dtype),
                 static_cast<char>(node.operand)});
    if (node.kind == ExprNode::Kind::Constant) text += concat(node.constant, node.constant.dtype());
    for (const Expr& argument : node.arguments)
      text += ' ' + std::to_string(places.at(&argument.node()));
    text += ';';
  });
  return text;
}

/// One address for each structure, so that a function that is traced on every call finds the
/// formulas of the first.
const Expr* interned(const Expr& body) {
  using Entry = std::pair<std::string, Expr>;
  static auto* const known = new AppendOnlyList<Entry>;
  std::string structure = structure_of(body);
  const Entry* found = known->find([&](const Entry& entry) { return entry.first == structure; });
  return &(found != nullptr ? *found : known->add({std::move(structure), body})).second;
}

}  // namespace

void ActivationFunction::trace(const Expr& result) {
  int operations = 0;
  for_each_node({&result, 1}, [&](const ExprNode& node) {
    operations += node.arguments.empty() ? 0 : 1;
    if (node.kind == ExprNode::Kind::Reduce)
      fail<InvalidArgument>(kOp, "the function sees one element at a time, and cannot reduce");
    if (node.kind == ExprNode::Kind::Operand && node.operand != 0)
      fail<InvalidArgument>(kOp, "the function reads operand ", node.operand, "; it has only one");
  });
  const Expr body = hoist_constants({&result, 1}, 1, numbers_)[0];
  if (operations > kMaxExprNodes || numbers_.size() > kMostNumbers) {
    fail<InvalidArgument>(kOp, "the function has ", operations, " operations and ", numbers_.size(),
                          " numbers; the limits are ", kMaxExprNodes, " and ", kMostNumbers);
  }
  form_.body = interned(body);
}

Expr preactivation(const ActivationForm& form, const Expr& z, DType dtype) {
  return form.body == nullptr ? z : z.astype(compute_type(dtype));
}

Expr activate(const ActivationForm& form, const Expr& z, DType dtype, int first_number) {
  if (form.body == nullptr) return activate(form.named, z);
  const Expr element = preactivation(form, z, dtype);
  std::unordered_map<const ExprNode*, Expr> rewritten;
  for_each_node({form.body, 1}, [&](const ExprNode& node) {
    if (node.kind == ExprNode::Kind::Operand) {
      rewritten.emplace(
          &node, node.operand == 0 ? element : Expr::operand(first_number + node.operand - 1));
      return;
    }
    std::vector<Expr> arguments;
    arguments.reserve(node.arguments.size());
    for (const Expr& argument : node.arguments) arguments.push_back(rewritten.at(&argument.node()));
    rewritten.emplace(&node, with_arguments(node, std::move(arguments)));
  });
  return rewritten.at(&form.body->node()).astype(compute_type(dtype));
}

}  // namespace tenfuse
