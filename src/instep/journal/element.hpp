// The types of elements that calls carry, and the ways to reduce them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

namespace instep::journal {

enum class DType : std::uint8_t {
  // The vector kernels reduce these.
  boolean,
  uint8,
  int8,
  uint16,
  int16,
  uint32,
  int32,
  uint64,
  int64,
  float16,
  bfloat16,
  float32,
  float64,
  // These are only named, in comparisons and verdicts.
  complex32,
  complex64,
  complex128,
  float8_e4m3fn,
  float8_e4m3fnuz,
  float8_e5m2,
  float8_e5m2fnuz,
  bytes,  // any other type, or a mixture
};

enum class ReduceOp : std::uint8_t { none, sum, avg, product, min, max, band, bor, bxor, premul_sum };

// Functions that the guard calls take narrow enums by reference. It may be built by another compiler, and GCC
// and Clang disagree on how to pass them by value.
std::size_t size_of(const DType& dtype);
std::string_view name_of(const DType& dtype);
std::string_view name_of(const ReduceOp& op);

}  // namespace instep::journal
