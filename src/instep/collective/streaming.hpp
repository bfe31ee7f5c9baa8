// Copying to memory without going through the cache.
#pragma once

#include <cstddef>
#include <span>

namespace instep::collective {

// True of AMD's processors. Writing a line that a core on another die has read is about five times slower
// there than writing to memory.
bool sharing_lines_is_slow();

// `to` is the start of a cache line. A later store with release order publishes the copy, as any other.
void copy_past_cache(std::byte* to, std::span<const std::byte> data);

}  // namespace instep::collective
