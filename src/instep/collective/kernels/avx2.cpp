// Kernels for AVX2 with F16C.
#if defined(__x86_64__)

#include <immintrin.h>

#include "instep/collective/kernels/target.hpp"

INSTEP_TARGET_BEGIN("avx2,f16c")

#include "instep/collective/kernels/fold.hpp"

namespace instep::collective::kernels {
namespace {

struct Avx2 {
  static constexpr std::size_t kVectorBytes = 32;
  using Floats = Lanes<float, 8>;
  using Halves = Lanes<std::uint16_t, 8>;

  static Floats from_float16(Halves halves) { return _mm256_cvtph_ps(bits_as<__m128i>(halves)); }

  static Halves to_float16(Floats floats) {
    return bits_as<Halves>(_mm256_cvtps_ph(floats, _MM_FROUND_TO_NEAREST_INT));
  }
};

}  // namespace

constinit const Table kAvx2 = TableOf<Avx2>::make();

}  // namespace instep::collective::kernels

INSTEP_TARGET_END

#endif
