#include "instep/collective/streaming.hpp"

#include <algorithm>

#include "instep/os/shared_memory.hpp"

#if defined(__x86_64__)
#include <emmintrin.h>
#endif

namespace instep::collective {

bool sharing_lines_is_slow() {
  // ThreadSanitizer does not see streaming stores.
#if defined(__x86_64__) && !defined(__SANITIZE_THREAD__)
  return __builtin_cpu_is("amd");
#else
  return false;
#endif
}

void copy_past_cache(std::byte* to, std::span<const std::byte> data) {
  std::size_t done = 0;
#if defined(__x86_64__)
  for (; done + os::kCacheLine <= data.size(); done += os::kCacheLine) {
    const auto* source = reinterpret_cast<const __m128i*>(data.data() + done);
    auto* target = reinterpret_cast<__m128i*>(to + done);
    for (std::size_t part = 0; part < os::kCacheLine / sizeof(__m128i); ++part) {
      _mm_stream_si128(target + part, _mm_loadu_si128(source + part));
    }
  }
  _mm_sfence();
#endif
  std::ranges::copy(data.subspan(done), to + done);
}

}  // namespace instep::collective
