// A cache of bounded size, which forgets the least recently used entry. The caller does the locking.
#pragma once

#include <cstddef>
#include <list>
#include <map>
#include <utility>

namespace ort_ops {

template <class Key, class Value>
class LruCache {
 public:
  explicit LruCache(size_t capacity) : capacity_(capacity) {}

  // Calls `make()` if the key is not there. The value stays valid until the next call.
  template <class Make>
  const Value& get(const Key& key, const Make& make) {
    if (const auto known = places_.find(key); known != places_.end()) {
      entries_.splice(entries_.begin(), entries_, known->second);
    } else {
      entries_.emplace_front(key, make());
      places_.emplace(key, entries_.begin());
    }
    if (entries_.size() > capacity_) {
      places_.erase(entries_.back().first);
      entries_.pop_back();
    }
    return entries_.front().second;
  }

 private:
  using Entries = std::list<std::pair<Key, Value>>;

  size_t capacity_;
  Entries entries_;  // the latest first
  std::map<Key, typename Entries::iterator> places_;
};

}  // namespace ort_ops
