// Kernels for AVX-512.
#if defined(__x86_64__)

#include <immintrin.h>

#include "instep/collective/kernels/target.hpp"

INSTEP_TARGET_BEGIN("avx512f,avx512bw,avx512dq,avx512vl")

#include "instep/collective/kernels/fold.hpp"

namespace instep::collective::kernels {
namespace {

struct Avx512 {
  static constexpr std::size_t kVectorBytes = 64;
  using Floats = Lanes<float, 16>;
  using Halves = Lanes<std::uint16_t, 16>;

  // With no mask, GCC 12 warns of an uninitialized value in its own header.
  static constexpr __mmask16 kAll = 0xffff;

  static Floats from_float16(Halves halves) { return _mm512_maskz_cvtph_ps(kAll, bits_as<__m256i>(halves)); }

  static Halves to_float16(Floats floats) {
    return bits_as<Halves>(_mm512_maskz_cvtps_ph(kAll, floats, _MM_FROUND_TO_NEAREST_INT));
  }
};

}  // namespace

constinit const Table kAvx512 = TableOf<Avx512>::make();

}  // namespace instep::collective::kernels

INSTEP_TARGET_END

#endif
