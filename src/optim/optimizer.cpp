// An optimizer's step. For each device and dtype, one upload and one small kernel count the step
// and give every parameter its coefficients; then a list of maps updates them all.

#include <map>

#include "core/tensor_lock.hpp"
#include "ops/core/apply_map.hpp"
#include "ops/core/map_list.hpp"
#include "ops/core/replay.hpp"
#include "optim/optimizer_state.hpp"
#include "tenfuse/ops/creation.hpp"
#include "tenfuse/ops/elementwise.hpp"
#include "tenfuse/ops/views.hpp"

namespace tenfuse::optim {
namespace {

using State = Optimizer::State;

/// Hands out a formula's operands in turn.
struct OperandList {
  int next = 0;

  Expr take() { return Expr::operand(next++); }
  std::vector<Expr> take(size_t count) {
    std::vector<Expr> taken;
    while (taken.size() < count) taken.push_back(take());
    return taken;
  }
};

/// The parameters of one device and compute dtype that have a gradient.
struct Batch {
  Device device;
  DType dtype;
  std::vector<size_t> indices;
};

/// The table has a column for every parameter. Its rows say whether that is in the batch, and give
/// its weight decay, and then its rule's numbers.
constexpr size_t kLeadingRows = 2;

/// Gives the table in row-major order, for the rates and weight decays of the moment.
std::function<std::vector<Scalar>(const State&)> table_of(const State& state, const Batch& batch) {
  std::vector<decltype(Rule::numbers)> rules;
  rules.reserve(state.groups.size());
  for (const State::Group& group : state.groups) rules.push_back(group.rule.numbers);
  std::vector<size_t> groups;
  groups.reserve(state.records.size());
  for (const State::Record& record : state.records) groups.push_back(record.group);
  return [rules = std::move(rules), groups = std::move(groups),
          indices = batch.indices](const State& now) {
    std::vector<std::vector<double>> columns;
    for (size_t i = 0; i < rules.size(); ++i) {
      const auto [lr, decay] =
          std::visit([](const auto& each) { return std::pair(each.lr, each.weight_decay); },
                     now.groups[i].options);
      std::vector<double>& column = columns.emplace_back(rules[i](lr, decay));
      column.insert(column.begin(), {0, decay});
    }
    std::vector<Scalar> table;
    table.reserve(columns[0].size() * groups.size());
    for (size_t row = 0; row < columns[0].size(); ++row) {
      for (const size_t group : groups) table.emplace_back(columns[group][row]);
    }
    for (const size_t index : indices) table[index] = 1.0;
    return table;
  };
}

Tensor upload_table(State& state, const Batch& batch, int64_t size) {
  auto numbers = table_of(state, batch);
  if (is_captured_by_host(batch.device)) {
    std::vector<Tensor> used = {state.step_counts.at(batch.device)};
    for (const size_t index : batch.indices) {
      used.push_back(state.parameters[index].detach());
      for (const auto& [key, moment] : state.records[index].moments) used.push_back(moment);
    }
    const GraphVariable table(batch.device, batch.dtype, numbers(state));
    state.hosted_steps.push_back({table, std::move(numbers), std::move(used)});
    return table.tensor();
  }
  auto next = [state = state.shared_from_this(), numbers = std::move(numbers),
               generation = state.generation] {
    if (state->generation != generation) {
      fail<InvalidArgument>(state->name, "its parameters or settings have changed in a way that ",
                            "a graph cannot follow; capture the step again");
    }
    return numbers(*state);
  };
  return step_values(batch.device, batch.dtype, size, std::move(next));
}

/// The new counts, the weight decay and the coefficients. The operands are the counts, the table's
/// rows and the condition.
Results counting(decltype(Rule::coefficients) coefficients, size_t numbers, DType dtype,
                 bool conditional) {
  OperandList list;
  const Expr steps = list.take();
  const Expr is_in_batch = list.take();
  const Expr weight_decay = list.take();
  const std::vector<Expr> given = list.take(numbers);
  const Expr counted = where(is_in_batch > 0, steps + 1, steps);
  Results results = {{conditional ? where(list.take(), counted, steps) : counted, DType::Int64},
                     {weight_decay, dtype}};
  for (const Expr& each : coefficients((steps + 1).astype(dtype), given))
    results.push_back({each, dtype});
  return results;
}

/// Returns the weight decay and each coefficient, with an element for every parameter.
std::vector<Tensor> count_step(State& state, const Batch& batch, const Tensor& condition) {
  const Rule& rule = state.groups[0].rule;
  const size_t numbers = rule.numbers(0, 0).size();
  const auto rows = static_cast<int64_t>(kLeadingRows + numbers);
  const int64_t columns = std::ssize(state.parameters);
  const Tensor table = reshape(upload_table(state, batch, rows * columns), {rows, columns});

  std::vector<Tensor> targets = {state.step_counts.at(batch.device)};
  std::vector<Operand> operands = {targets[0]};
  for (int64_t row = 0; row < rows; ++row) operands.emplace_back(select(table, 0, row));
  if (condition.defined()) operands.emplace_back(condition);
  const auto make = [](auto... key) { return counting(key...); };
  const Formula& formula =
      cached_formula(make, rule.coefficients, numbers, batch.dtype, condition.defined());
  while (targets.size() < formula.results().size())
    targets.push_back(empty({columns}, {batch.dtype, batch.device}));
  write_map(state.name, formula, operands, targets);
  targets.erase(targets.begin());
  return targets;
}

/// All that an update's formula depends on.
struct Form {
  decltype(Rule::update) update;
  Variant variant;
  DType dtype;
  size_t moments;
  size_t coefficients;
  size_t settings;
  bool conditional;

  bool operator==(const Form&) const = default;
};

/// The new parameter and moments. The operands are the parameter, its gradient, the moments, the
/// weight decay, the coefficients, the settings and the condition.
Results updating(const Form& form) {
  OperandList list;
  const Expr parameter = list.take();
  const Expr grad = form.variant.maximize ? -list.take() : list.take();
  const std::vector<Expr> moments = list.take(form.moments);
  const Expr weight_decay = list.take();
  const Terms before{parameter, form.variant.decays ? grad + weight_decay * parameter : grad,
                     moments, list.take(form.coefficients), list.take(form.settings)};
  Terms after = before;
  form.update(form.variant, after);
  const Expr condition = list.take();
  const auto chosen = [&](const Expr& fresh, const Expr& old) {
    return form.conditional ? where(condition, fresh, old) : fresh;
  };
  Results results = {{chosen(after.parameter, before.parameter), form.dtype}};
  for (size_t i = 0; i < form.moments; ++i)
    results.push_back({chosen(after.moments[i], before.moments[i]), compute_type(form.dtype)});
  return results;
}

void add_update(MapList& updates, State& state, size_t index, const std::vector<Tensor>& moments,
                const std::vector<Tensor>& coefficients, const Tensor& condition) {
  const Tensor& parameter = state.parameters[index];
  const Rule& rule = state.rule_of(index);
  std::vector<Tensor> targets = {parameter};
  targets.insert(targets.end(), moments.begin(), moments.end());
  std::vector<Operand> operands = {parameter, parameter.grad()};
  operands.insert(operands.end(), moments.begin(), moments.end());
  for (const Tensor& each : coefficients)
    operands.emplace_back(select(each, 0, static_cast<int64_t>(index)));
  operands.insert(operands.end(), rule.settings.begin(), rule.settings.end());
  if (condition.defined()) operands.emplace_back(condition);
  const Form form{.update = rule.update,
                  .variant = rule.variant,
                  .dtype = parameter.dtype(),
                  .moments = moments.size(),
                  .coefficients = coefficients.size() - 1,
                  .settings = rule.settings.size(),
                  .conditional = condition.defined()};
  const auto make = [](const Form& key) { return updating(key); };
  updates.add(cached_formula(make, form), operands, targets);
}

void take_step(State& state, const Tensor& condition) {
  const UsingTensors in_use;
  std::map<std::pair<Device, DType>, std::vector<size_t>> batches;
  std::vector<std::vector<Tensor>> moments(state.parameters.size());
  for (size_t i = 0; i < state.parameters.size(); ++i) {
    const Tensor& parameter = state.parameters[i];
    if (!parameter.grad().defined()) continue;
    moments[i] = state.moments_of(i, state.rule_of(i));
    if (state.records[i].counted_on != parameter.device()) {
      state.check_not_captured(i);
      state.set_steps(state.steps());
    }
    batches[{parameter.device(), compute_type(parameter.dtype())}].push_back(i);
  }
  for (auto& [kind, indices] : batches) {
    const Batch batch{kind.first, kind.second, std::move(indices)};
    const Tensor local = condition.defined() ? condition.to(batch.device) : condition;
    const std::vector<Tensor> coefficients = count_step(state, batch, local);
    MapList updates(state.name);
    for (const size_t index : batch.indices)
      add_update(updates, state, index, moments[index], coefficients, local);
    updates.run();
  }
}

}  // namespace

void Optimizer::step() const { take_step(*state_, {}); }

void Optimizer::step_if(const Tensor& condition) const {
  check_defined("step_if", {condition});
  check_same_dtype("step_if", "the condition", condition, DType::Bool);
  check_same_shape("step_if", "the condition", condition, {});
  take_step(*state_, condition);
}

void Optimizer::zero_grad() const {
  for (const Tensor& parameter : parameters()) parameter.set_grad({});
}

}  // namespace tenfuse::optim
