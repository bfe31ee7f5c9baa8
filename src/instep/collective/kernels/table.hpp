// The table of kernels that each instruction set provides.
#pragma once

#include <array>
#include <cstddef>

#include "instep/collective/kernels/reduce.hpp"

namespace instep::collective::kernels {

using Row = std::array<ReduceKernel, static_cast<std::size_t>(journal::ReduceOp::bxor) + 1>;
using Table = std::array<Row, static_cast<std::size_t>(journal::DType::float64) + 1>;

// Constant data, so that no instruction of a set runs before the processor has been asked about it.
extern const Table kPlain;
#if defined(__x86_64__)
extern const Table kAvx2;
extern const Table kAvx512;
#elif defined(__aarch64__)
extern const Table kNeon;
#endif

}  // namespace instep::collective::kernels
