#include "autograd/reads.hpp"

#include <algorithm>
#include <utility>

namespace tenfuse::autograd {
namespace {

thread_local LeafReads::Scope* innermost_reads = nullptr;

}  // namespace

LeafReads::Scope::Scope(LeafReads& reads)
    : reads_(reads), outer_(std::exchange(innermost_reads, this)) {}

LeafReads::Scope::~Scope() {
  innermost_reads = outer_;
  for (auto& [watched, version] : reads_.versions_) {
    if (const auto storage = watched.lock()) version = storage->version();
  }
}

void LeafReads::Scope::note(TensorList inputs) {
  for (Scope* scope = innermost_reads; scope != nullptr; scope = scope->outer_) {
    for (const Tensor& input : inputs) {
      if (input.defined() && input.is_leaf()) scope->reads_.versions_.try_emplace(input.storage());
    }
  }
}

bool LeafReads::have_changed() const {
  return std::ranges::any_of(versions_, [](const auto& entry) {
    const auto storage = entry.first.lock();
    return storage != nullptr && storage->version() != entry.second;
  });
}

}  // namespace tenfuse::autograd
