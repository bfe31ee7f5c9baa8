// Kernels for NEON, which every arm64 processor has.
#if defined(__aarch64__)

#include <arm_neon.h>

#include "instep/collective/kernels/fold.hpp"

namespace instep::collective::kernels {
namespace {

struct Neon {
  static constexpr std::size_t kVectorBytes = 16;
  using Floats = Lanes<float, 4>;
  using Halves = Lanes<std::uint16_t, 4>;

  static Floats from_float16(Halves halves) {
    return bits_as<Floats>(vcvt_f32_f16(bits_as<float16x4_t>(halves)));
  }

  static Halves to_float16(Floats floats) {
    return bits_as<Halves>(vcvt_f16_f32(bits_as<float32x4_t>(floats)));
  }
};

}  // namespace

constinit const Table kNeon = TableOf<Neon>::make();

}  // namespace instep::collective::kernels

#endif
