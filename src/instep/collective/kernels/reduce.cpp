#include "instep/collective/kernels/reduce.hpp"

#if defined(__x86_64__)
#include <cpuid.h>
#endif

#include "instep/collective/kernels/table.hpp"

namespace instep::collective {
namespace {

#if defined(__x86_64__)
// Clang 14's __builtin_cpu_supports does not know this feature.
bool has_f16c() {
  unsigned eax = 0;
  unsigned ebx = 0;
  unsigned ecx = 0;
  unsigned edx = 0;
  return __get_cpuid(1, &eax, &ebx, &ecx, &edx) != 0 && (ecx & bit_F16C) != 0;
}
#endif

// Null for a set of another architecture.
const kernels::Table* table_of(InstructionSet set) {
  switch (set) {
    case InstructionSet::plain:
      return &kernels::kPlain;
#if defined(__x86_64__)
    case InstructionSet::avx2:
      return &kernels::kAvx2;
    case InstructionSet::avx512:
      return &kernels::kAvx512;
#elif defined(__aarch64__)
    case InstructionSet::neon:
      return &kernels::kNeon;
#endif
    default:
      return nullptr;
  }
}

ReduceKernel look_up(const kernels::Table* table, journal::DType dtype, journal::ReduceOp op) {
  const auto row = static_cast<std::size_t>(dtype);
  const auto column = static_cast<std::size_t>(op);
  if (table == nullptr || row >= table->size() || column >= table->front().size()) {
    return nullptr;
  }
  return (*table)[row][column];
}

}  // namespace

std::string_view name_of(InstructionSet set) {
  switch (set) {
    case InstructionSet::avx2:
      return "AVX2";
    case InstructionSet::avx512:
      return "AVX-512";
    case InstructionSet::neon:
      return "NEON";
    case InstructionSet::plain:
      break;
  }
  return "plain";
}

std::vector<InstructionSet> supported_instruction_sets() {
  std::vector sets{InstructionSet::plain};
#if defined(__x86_64__)
  __builtin_cpu_init();  // a caller may be a static initializer that runs before the compiler's own
  if (__builtin_cpu_supports("avx2") && has_f16c()) {
    sets.push_back(InstructionSet::avx2);
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
      sets.push_back(InstructionSet::avx512);
    }
  }
#elif defined(__aarch64__)
  sets.push_back(InstructionSet::neon);
#endif
  return sets;
}

ReduceKernel find_kernel(journal::DType dtype, journal::ReduceOp op, InstructionSet set) {
  return look_up(table_of(set), dtype, op);
}

ReduceKernel find_kernel(const journal::DType& dtype, const journal::ReduceOp& op) {
  static const kernels::Table* const fastest = table_of(supported_instruction_sets().back());
  return look_up(fastest, dtype, op);
}

}  // namespace instep::collective
