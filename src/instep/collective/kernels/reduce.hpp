// Element-wise reductions over several buffers, with the instruction set chosen at run time.
#pragma once

#include <cstddef>
#include <span>
#include <string_view>
#include <vector>

#include "instep/journal/element.hpp"

namespace instep::collective {

// Folds `count` elements of one or more sources from first to last, so a result never depends on
// the count, the alignment or the instruction set. The result goes to `out` and, unless it is null,
// to `copy` too. Each may be exactly one of the sources, but overlaps none in part. Buffers need
// only their element's alignment.
using ReduceKernel = void (*)(std::span<const std::byte* const> sources, std::byte* out, std::byte* copy,
                              std::size_t count);

enum class InstructionSet { plain, avx2, avx512, neon };

std::string_view name_of(InstructionSet set);

// What this processor can run, the fastest last.
std::vector<InstructionSet> supported_instruction_sets();

// Null where the operation has no meaning for the type, such as BAND on floats.
ReduceKernel find_kernel(journal::DType dtype, journal::ReduceOp op, InstructionSet set);
ReduceKernel find_kernel(const journal::DType& dtype, const journal::ReduceOp& op);

}  // namespace instep::collective
