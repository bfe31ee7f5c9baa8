// Which ranges of an arena are free. Neighbours are joined, so sizes that vary do not make it grow.
#pragma once

#include <map>
#include <set>

#include "instep/loader/arena.hpp"

namespace instep::loader {

class FreeSpace {
 public:
  void add(Range range) {
    if (const auto after = by_start_.find(range.end()); after != by_start_.end()) {
      range.size += after->second;
      remove({after->first, after->second});
    }
    if (auto before = by_start_.lower_bound(range.start); before != by_start_.begin()) {
      if (--before; before->first + before->second == range.start) {
        range = {before->first, before->second + range.size};
        remove({before->first, before->second});
      }
    }
    by_start_.emplace(range.start, range.size);
    by_size_.emplace(range.size, range.start);
  }

  // From the smallest range that fits.
  std::optional<Offset> take(std::uint64_t size) {
    const auto fit = by_size_.lower_bound({size, 0});
    if (fit == by_size_.end()) {
      return std::nullopt;
    }
    const Range range{fit->second, fit->first};
    remove(range);
    if (range.size > size) {
      add({range.start + size, range.size - size});
    }
    return range.start;
  }

  // Sizes, by start.
  [[nodiscard]] const std::map<Offset, std::uint64_t>& ranges() const { return by_start_; }

 private:
  void remove(Range range) {
    by_start_.erase(range.start);
    by_size_.erase({range.size, range.start});
  }

  std::map<Offset, std::uint64_t> by_start_;
  std::set<std::pair<std::uint64_t, Offset>> by_size_;
};

}  // namespace instep::loader
