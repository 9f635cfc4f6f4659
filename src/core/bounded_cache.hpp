#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <string>
#include <unordered_map>
#include <utility>

namespace tenfuse {

/// Shared values by key. After every `period` additions it drops the entries that nobody else holds
/// and that nobody has asked for in that time. The caller locks it.
template <class Value, class Key = std::string, class Hash = std::hash<Key>>
class BoundedCache {
 public:
  using Pointer = std::shared_ptr<const Value>;

  explicit BoundedCache(size_t period) : period_(period) {}

  /// Null if there is none.
  Pointer find(const Key& key) {
    const auto found = entries_.find(key);
    if (found == entries_.end()) return nullptr;
    found->second.is_recent = true;
    return found->second.value;
  }

  /// The entry of `key`, which is `value` unless there was one.
  Pointer add(Key key, Pointer value) {
    if (++additions_ % period_ == 0) sweep();
    return entries_.try_emplace(std::move(key), Entry{std::move(value)}).first->second.value;
  }

 private:
  struct Entry {
    Pointer value;
    bool is_recent = true;
  };

  void sweep() {
    std::erase_if(entries_, [](const auto& item) {
      return !item.second.is_recent && item.second.value.use_count() == 1;
    });
    for (auto& item : entries_) item.second.is_recent = false;
  }

  size_t period_;
  size_t additions_ = 0;
  std::unordered_map<Key, Entry, Hash> entries_;
};

}  // namespace tenfuse
