#pragma once

#include <atomic>
#include <utility>

namespace tenfuse {

/// A short list for caches that every op reads: it takes no lock, and its entries never move. Two
/// threads that miss at once may both add an entry.
template <class T>
class AppendOnlyList {
 public:
  AppendOnlyList() = default;
  AppendOnlyList(const AppendOnlyList&) = delete;
  AppendOnlyList& operator=(const AppendOnlyList&) = delete;
  ~AppendOnlyList() {
    for (const Link* link = head_.load(); link != nullptr;) delete std::exchange(link, link->next);
  }

  /// The newest entry that `matches`, or null.
  template <class Predicate>
  const T* find(Predicate matches) const {
    for (const Link* link = head_.load(std::memory_order_acquire); link; link = link->next) {
      if (matches(link->value)) return &link->value;
    }
    return nullptr;
  }

  const T& add(T value) {
    auto* link = new Link{std::move(value), head_.load()};
    while (!head_.compare_exchange_weak(link->next, link)) {
    }
    return link->value;
  }

 private:
  struct Link {
    T value;
    const Link* next;
  };
  std::atomic<const Link*> head_ = nullptr;
};

}  // namespace tenfuse
