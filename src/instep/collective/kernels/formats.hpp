// How each type of element goes from memory (Stored) to the type that it is folded in (Value), and back.
//
// Every NaN is stored as the type's default quiet NaN. Which payload and sign an operation yields
// depends on the processor, and on the order in which the compiler wrote the operands.
#pragma once

#include "instep/collective/kernels/lanes.hpp"

namespace instep::collective::kernels {
namespace {

template <class T, std::size_t N>
Lanes<T, N> with_default_nan(Lanes<T, N> value) {
  using V = Lanes<T, N>;
  // NOLINTNEXTLINE(misc-redundant-expression): std::isnan takes no vectors
  return value != value ? splat<V>(static_cast<T>(__builtin_nan(""))) : value;
}

template <class T>
struct Native {
  using Stored = T;
  using Value = T;

  template <std::size_t N>
  static Lanes<T, N> widen(Lanes<T, N> stored) {
    return stored;
  }

  template <std::size_t N>
  static Lanes<T, N> narrow(Lanes<T, N> value) {
    if constexpr (std::is_floating_point_v<T>) {
      return with_default_nan<T, N>(value);
    } else {
      return value;
    }
  }
};

// A tensor viewed as bool may hold any byte.
struct Boolean : Native<std::uint8_t> {
  template <std::size_t N>
  static Lanes<Value, N> widen(Lanes<Stored, N> stored) {
    const auto one = splat<Lanes<Value, N>>(Value{1});
    return stored < one ? stored : one;
  }
};

struct BFloat16 {
  using Stored = std::uint16_t;
  using Value = float;

  template <std::size_t N>
  static Lanes<float, N> widen(Lanes<Stored, N> stored) {
    return bits_as<Lanes<float, N>>(convert<Lanes<std::uint32_t, N>>(stored) << 16U);
  }

  template <std::size_t N>
  static Lanes<Stored, N> narrow(Lanes<float, N> value) {
    const auto bits = bits_as<Lanes<std::uint32_t, N>>(with_default_nan<float, N>(value));
    const auto odd = (bits >> 16U) & 1U;
    return convert<Lanes<Stored, N>>((bits + 0x7fffU + odd) >> 16U);
  }
};

// The difference between the exponent biases of float32 and float16, in float32's exponent field.
constexpr std::uint32_t kRebias = (127U - 15U) << 23U;

inline float from_float16(std::uint16_t half) {
  const std::uint32_t sign = (half & 0x8000U) << 16U;
  const std::uint32_t magnitude = half & 0x7fffU;
  if (magnitude < 0x0400U) {  // zero or denormal
    return bits_as<float>(sign | bits_as<std::uint32_t>(static_cast<float>(magnitude) * 0x1p-24F));
  }
  const std::uint32_t rebias = magnitude < 0x7c00U ? kRebias : 2 * kRebias;  // all ones stay all ones
  return bits_as<float>(sign | ((magnitude << 13U) + rebias));
}

inline std::uint16_t to_float16(float value) {
  const std::uint32_t sign = (bits_as<std::uint32_t>(value) >> 16U) & 0x8000U;
  const float magnitude = __builtin_fabsf(value);
  std::uint32_t half = 0x7e00U;
  if (magnitude < 0x1p-14F) {
    // Floats near 0.5 are spaced as float16's denormals are, so the addition does the rounding.
    half = bits_as<std::uint32_t>(magnitude + 0.5F) - bits_as<std::uint32_t>(0.5F);
  } else if (magnitude < 0x1p16F) {
    const std::uint32_t bits = bits_as<std::uint32_t>(magnitude) - kRebias;
    half = (bits + 0xfffU + ((bits >> 13U) & 1U)) >> 13U;
  } else if (magnitude >= 0x1p16F) {
    half = 0x7c00U;
  }
  return static_cast<std::uint16_t>(sign | half);
}

// Whole vectors use the instruction set's own conversions.
template <class Set>
struct Float16 {
  using Stored = std::uint16_t;
  using Value = float;

  template <std::size_t N>
  static Lanes<float, N> widen(Lanes<Stored, N> stored) {
    if constexpr (N == 1) {
      return from_float16(stored);
    } else {
      return Set::from_float16(stored);
    }
  }

  template <std::size_t N>
  static Lanes<Stored, N> narrow(Lanes<float, N> value) {
    if constexpr (N == 1) {
      return to_float16(with_default_nan<float, N>(value));
    } else {
      return Set::to_float16(with_default_nan<float, N>(value));
    }
  }
};

}  // namespace
}  // namespace instep::collective::kernels
