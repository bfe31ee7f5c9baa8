#include "instep/cluster/testimony.hpp"

namespace instep::cluster {

std::vector<Stride> strides_of(const std::vector<Rank>& ranks) {
  std::vector<Stride> strides;
  for (const Rank rank : ranks) {
    Stride* last = strides.empty() ? nullptr : &strides.back();
    if (last != nullptr && last->count == 1) {
      last->step = rank - last->first;
    }
    if (last != nullptr && rank == last->first + last->count * last->step) {
      ++last->count;
    } else {
      strides.push_back({rank, 1, 0});
    }
  }
  return strides;
}

std::vector<Rank> ranks_of(const std::vector<Stride>& strides, int size) {
  std::vector<Rank> ranks;
  std::vector<bool> seen(size);
  for (const Stride& stride : strides) {
    for (std::int64_t index = 0; index < stride.count; ++index) {
      const std::int64_t rank = stride.first + index * stride.step;
      if (rank < 0 || rank >= size || seen[rank]) {
        return {};
      }
      seen[rank] = true;
      ranks.push_back(static_cast<Rank>(rank));
    }
  }
  return ranks;
}

}  // namespace instep::cluster
