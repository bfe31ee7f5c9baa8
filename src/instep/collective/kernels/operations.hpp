// The reduce operations, on scalars and vectors alike: `combine` takes in a source, `finish` ends the fold.
#pragma once

#include "instep/collective/kernels/lanes.hpp"

namespace instep::collective::kernels {
namespace {

struct Operation {
  template <class V>
  static V finish(V total, std::size_t /*sources*/) {
    return total;
  }
};

struct Sum : Operation {
  template <class V>
  static V combine(V total, V next) {
    return static_cast<V>(total + next);
  }
};

struct Product : Operation {
  template <class V>
  static V combine(V total, V next) {
    if constexpr (std::is_same_v<V, std::uint16_t>) {
      return static_cast<V>(std::uint32_t{total} * next);  // promoted to int, it could overflow
    } else {
      return static_cast<V>(total * next);
    }
  }
};

// A NaN in `total` stays, since it compares false. Of two zeros the first stays.
struct Min : Operation {
  template <class V>
  static V combine(V total, V next) {
    const V least = next < total ? next : total;
    // NOLINTNEXTLINE(misc-redundant-expression): std::isnan takes no vectors
    return next != next ? next : least;
  }
};

struct Max : Operation {
  template <class V>
  static V combine(V total, V next) {
    const V greatest = next > total ? next : total;
    // NOLINTNEXTLINE(misc-redundant-expression): std::isnan takes no vectors
    return next != next ? next : greatest;
  }
};

struct And : Operation {
  template <class V>
  static V combine(V total, V next) {
    return static_cast<V>(total & next);
  }
};

struct Or : Operation {
  template <class V>
  static V combine(V total, V next) {
    return static_cast<V>(total | next);
  }
};

struct Xor : Operation {
  template <class V>
  static V combine(V total, V next) {
    return static_cast<V>(total ^ next);
  }
};

// The mean of elements of type T. Integers are summed as unsigned, and get their sign back here.
template <class T>
struct Average : Sum {
  template <class V>
  static V finish(V total, std::size_t sources) {
    if constexpr (std::is_floating_point_v<T>) {
      return total / static_cast<T>(sources);
    } else if constexpr (std::is_integral_v<V>) {
      // The number of sources may not fit in T.
      using Wide = std::conditional_t<std::is_signed_v<T>, std::int64_t, std::uint64_t>;
      return static_cast<V>(static_cast<T>(total) / static_cast<Wide>(sources));
    } else {
      for (std::size_t lane = 0; lane < sizeof(V) / sizeof(T); ++lane) {  // no set divides integer vectors
        total[lane] = finish<std::make_unsigned_t<T>>(total[lane], sources);
      }
      return total;
    }
  }
};

}  // namespace
}  // namespace instep::collective::kernels
