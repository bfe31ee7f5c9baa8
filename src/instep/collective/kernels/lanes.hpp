// N numbers that are worked on together: a vector, or for N = 1 an ordinary scalar.
#pragma once

#include "instep/collective/kernels/target.hpp"

namespace instep::collective::kernels {
namespace {

template <class T, std::size_t N>
struct LanesOf {
  using Type [[gnu::vector_size(N * sizeof(T))]] = T;
};

template <class T>
struct LanesOf<T, 1> {
  using Type = T;
};

template <class T, std::size_t N>
using Lanes = typename LanesOf<T, N>::Type;

// std::bit_cast is compiled outside the region, where wide vectors are passed differently.
template <class To, class From>
To bits_as(From from) {
  return __builtin_bit_cast(To, from);
}

template <class V, class T>
V splat(T value) {
  return static_cast<V>(V{} + value);
}

template <class To, class From>
To convert(From from) {
  if constexpr (std::is_arithmetic_v<From>) {
    return static_cast<To>(from);
  } else {
    return __builtin_convertvector(from, To);
  }
}

template <class V>
V load(const std::byte* from) {
  V lanes;
  std::memcpy(&lanes, from, sizeof lanes);
  return lanes;
}

template <class V>
void store(std::byte* to, V lanes) {
  std::memcpy(to, &lanes, sizeof lanes);
}

}  // namespace
}  // namespace instep::collective::kernels
