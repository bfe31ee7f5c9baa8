// What a reduction should give, worked out slowly and with none of the kernels' code or bit tricks.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <functional>
#include <limits>
#include <numeric>
#include <vector>

#include "instep/journal/element.hpp"

namespace instep::collective::reference {

using journal::DType;
using journal::ReduceOp;

// An element's bits, whatever its type.
using Bits = std::uint64_t;

// An IEEE 754 binary format.
struct FloatFormat {
  int exponent_bits;
  int fraction_bits;

  Bits sign() const { return Bits{1} << (exponent_bits + fraction_bits); }
  Bits least_normal() const { return Bits{1} << fraction_bits; }
  Bits infinity() const { return sign() - least_normal(); }
  Bits nan() const { return infinity() + least_normal() / 2; }
  int least_exponent() const { return 2 - (1 << (exponent_bits - 1)); }

  double decode(Bits bits) const {
    const Bits magnitude = bits % sign();
    if (magnitude > infinity()) {
      return std::numeric_limits<double>::quiet_NaN();
    }
    const int field = static_cast<int>(magnitude / least_normal());
    const Bits significand = magnitude % least_normal() + (field > 0 ? least_normal() : 0);
    const int exponent = least_exponent() + std::max(field - 1, 0) - fraction_bits;
    const double value = magnitude == infinity() ? HUGE_VAL : std::ldexp(significand, exponent);
    return bits == magnitude ? value : -value;
  }

  Bits encode(double value) const {
    if (std::isnan(value)) {
      return nan();
    }
    Bits magnitude = infinity();
    if (std::isfinite(value)) {
      const int exponent = value == 0 ? least_exponent() : std::max(std::ilogb(value), least_exponent());
      const double significand = std::nearbyint(std::ldexp(std::abs(value), fraction_bits - exponent));
      const auto binades = static_cast<Bits>(exponent - least_exponent());
      magnitude = std::min(binades * least_normal() + static_cast<Bits>(significand), infinity());
    }
    return magnitude + (std::signbit(value) ? sign() : 0);
  }
};

inline bool is_float(DType dtype) { return dtype >= DType::float16 && dtype <= DType::float64; }

inline FloatFormat format_of(DType dtype) {
  switch (dtype) {
    case DType::float16:
      return {5, 10};
    case DType::bfloat16:
      return {8, 7};
    case DType::float32:
      return {8, 23};
    default:
      return {11, 52};
  }
}

template <class T>
Bits fold_floats(FloatFormat format, ReduceOp op, const std::vector<Bits>& elements) {
  auto total = static_cast<T>(format.decode(elements[0]));
  for (std::size_t i = 1; i < elements.size(); ++i) {
    const auto next = static_cast<T>(format.decode(elements[i]));
    if (std::isnan(total) || std::isnan(next)) {
      return format.nan();
    }
    if (op == ReduceOp::min) {
      total = std::min(total, next);
    } else if (op == ReduceOp::max) {
      total = std::max(total, next);
    } else {
      total = op == ReduceOp::product ? total * next : total + next;
    }
  }
  return format.encode(op == ReduceOp::avg ? total / static_cast<T>(elements.size()) : total);
}

inline Bits fold_integers(DType dtype, ReduceOp op, const std::vector<Bits>& elements) {
  const Bits mask = ~Bits{0} >> (64 - 8 * size_of(dtype));
  const bool is_signed = name_of(dtype).starts_with("int");
  const auto value = [&](Bits bits) -> __int128 {
    return is_signed && bits > mask / 2 ? __int128{bits} - mask - 1 : bits;
  };
  const auto fold = [&](auto combine) {
    return std::accumulate(elements.begin() + 1, elements.end(), elements[0], combine) & mask;
  };
  switch (op) {
    case ReduceOp::sum:
      return fold(std::plus{});
    case ReduceOp::avg:
      return static_cast<Bits>(value(fold(std::plus{})) / std::ssize(elements)) & mask;
    case ReduceOp::product:
      return fold(std::multiplies{});
    case ReduceOp::min:
      return std::ranges::min(elements, {}, value);
    case ReduceOp::max:
      return std::ranges::max(elements, {}, value);
    case ReduceOp::band:
      return fold(std::bit_and{});
    case ReduceOp::bor:
      return fold(std::bit_or{});
    default:
      return fold(std::bit_xor{});
  }
}

inline Bits fold_booleans(ReduceOp op, const std::vector<Bits>& elements) {
  const auto set = std::ssize(elements) - std::ranges::count(elements, 0);
  if (op == ReduceOp::bxor) {
    return set % 2;
  }
  const bool needs_all = op == ReduceOp::product || op == ReduceOp::min || op == ReduceOp::band;
  return set >= (needs_all ? std::ssize(elements) : 1) ? 1 : 0;
}

// `elements` has one element of each source.
inline Bits fold(DType dtype, ReduceOp op, const std::vector<Bits>& elements) {
  if (dtype == DType::float64) {
    return fold_floats<double>(format_of(dtype), op, elements);
  }
  if (is_float(dtype)) {
    return fold_floats<float>(format_of(dtype), op, elements);
  }
  return dtype == DType::boolean ? fold_booleans(op, elements) : fold_integers(dtype, op, elements);
}

}  // namespace instep::collective::reference
