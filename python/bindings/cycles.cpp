// The collector subtracts the references that objects report from their counts, so a graph's one
// reference to a function may be reported only once, however many tensors lead to it. A tensor
// reports what it alone holds. What tensors hold together takes a `GraphMirror`.

#include "cycles.hpp"

#include <array>
#include <span>
#include <unordered_map>
#include <utility>

#include "tenfuse/binding.hpp"

namespace tenfuse::python {
namespace {

constexpr int kOldestGeneration = 2;

/// What only some handles keep alive.
struct Holdings {
  std::vector<std::pair<const void*, const void*>> references;
  /// Each Python function, after the address that `references` has for it.
  std::vector<std::pair<const void*, PyObject*>> functions;

  bool operator==(const Holdings&) const = default;
};

/// Nothing if memory runs out: a later collection will see it.
Holdings holdings_of(std::span<const Tensor* const> handles) {
  try {
    binding::Owned owned = binding::owned_by(handles);
    Holdings holdings{std::move(owned.references), {}};
    const auto add_each = [&](const auto& functions) {
      for (const auto* function : functions) {
        const auto* callback = function->template target<GraphCallback>();
        if (callback == nullptr || !callback->is_only_owner()) continue;
        holdings.functions.emplace_back(function, callback->function());
      }
    };
    add_each(owned.checkpoints);
    add_each(owned.backwards);
    return holdings;
  } catch (const std::bad_alloc&) {
    return {};
  }
}

int visit_functions(const Holdings& holdings, visitproc visit, void* argument) {
  for (const auto& [address, function] : holdings.functions) {
    if (const int stop = visit(function, argument)) return stop;
  }
  return 0;
}

/// For the length of one collection, a Python list for each object of the tensors' graphs, which
/// holds what that object holds. So a function is reachable whenever a tensor that leads to it is.
/// The graphs' own references must then not count, and the mirror reports them as held by garbage.
struct GraphMirror {
  /// By tensor. The mirror holds the tensors too, so that `handles` stay valid.
  std::unordered_map<PyObject*, std::pair<nb::object, nb::list>> roots;
  std::vector<const Tensor*> handles;
  Holdings holdings;
};

/// The collection's mirror, as the only reference to a Python object; else null.
PyObject* active_mirror = nullptr;

int traverse_mirror(PyObject* self, visitproc visit, void* argument) {
  if (const int stop = visit(reinterpret_cast<PyObject*>(Py_TYPE(self)), argument)) return stop;
  if (self != active_mirror) return 0;
  // Reporting `active_mirror` as its own reference makes it garbage, which keeps nothing alive.
  if (const int stop = visit(self, argument)) return stop;
  const GraphMirror& mirror = *nb::inst_ptr<GraphMirror>(self);
  for (const auto& [tensor, root] : mirror.roots) {
    if (const int stop = visit(tensor, argument)) return stop;
  }
  // A finalizer or another thread may have made a way to a function that the lists do not show.
  if (holdings_of(mirror.handles) != mirror.holdings) return 0;
  return visit_functions(mirror.holdings, visit, argument);
}

void start_mirror() {
  GraphMirror mirror;
  const nb::list objects(nb::module_::import_("gc").attr("get_objects")());
  const nb::handle tensor_type = nb::type<Tensor>();
  std::vector<nb::handle> tensors;
  for (const nb::handle object : objects) {
    if (!object.type().is(tensor_type) || !nb::inst_ready(object)) continue;
    tensors.push_back(object);
    mirror.handles.push_back(nb::inst_ptr<Tensor>(object));
  }
  mirror.holdings = holdings_of(mirror.handles);
  if (mirror.holdings.functions.empty()) return;

  std::unordered_map<const void*, nb::list> lists;
  for (const auto& [holder, held] : mirror.holdings.references) lists[holder].append(lists[held]);
  for (const auto& [address, function] : mirror.holdings.functions) {
    lists[address].append(nb::handle(function));
  }
  for (const nb::handle tensor : tensors) {
    mirror.roots.try_emplace(tensor.ptr(), nb::borrow(tensor), lists[nb::inst_ptr<Tensor>(tensor)]);
  }
  active_mirror = nb::cast(std::move(mirror)).release().ptr();
}

void on_collection(const nb::str& phase, const nb::dict& details) {
  nb::handle(std::exchange(active_mirror, nullptr)).dec_ref();
  if (GraphCallback::count > 0 && phase.equal(nb::str("start")) &&
      nb::cast<int>(details["generation"]) == kOldestGeneration) {
    start_mirror();
  }
}

}  // namespace

int traverse_tensor(PyObject* self, visitproc visit, void* argument) {
  if (const int stop = visit(reinterpret_cast<PyObject*>(Py_TYPE(self)), argument)) return stop;
  if (active_mirror != nullptr) {
    const auto& roots = nb::inst_ptr<GraphMirror>(active_mirror)->roots;
    const auto found = roots.find(self);
    return found == roots.end() ? 0 : visit(found->second.second.ptr(), argument);
  }
  if (GraphCallback::count == 0 || !nb::inst_ready(self)) return 0;
  const std::array<const Tensor*, 1> handle = {nb::inst_ptr<Tensor>(self)};
  return visit_functions(holdings_of(handle), visit, argument);
}

void watch_collections(nb::module_& module) {
  static const std::array<PyType_Slot, 2> kSlots = {
      {{Py_tp_traverse, reinterpret_cast<void*>(traverse_mirror)}, {0, nullptr}}};
  const nb::class_<GraphMirror> mirror(module, "_GraphMirror", nb::type_slots(kSlots.data()));
  nb::module_::import_("gc").attr("callbacks").attr("append")(nb::cpp_function(&on_collection));
}

}  // namespace tenfuse::python
