#pragma once

// The leaves that recorded ops read, for a function that will run again and must find them
// unchanged.

#include <map>
#include <memory>

#include "autograd/tape.hpp"

namespace tenfuse::autograd {

class LeafReads {
 public:
  /// While it lives, `reads` learns of each leaf that is an input of an op that this thread
  /// records. Scopes nest.
  class Scope {
   public:
    explicit Scope(LeafReads& reads);
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    /// What has been written up to here counts as no change.
    ~Scope();

    static void note(TensorList inputs);

   private:
    LeafReads& reads_;
    Scope* outer_;
  };

  /// Stops watching the memory of `tensor`.
  void ignore(const Tensor& tensor) { versions_.erase(tensor.storage()); }
  /// Whether any that is still alive has been written since the last scope ended.
  bool have_changed() const;

 private:
  std::map<std::weak_ptr<Storage>, uint64_t, std::owner_less<>> versions_;
};

}  // namespace tenfuse::autograd
