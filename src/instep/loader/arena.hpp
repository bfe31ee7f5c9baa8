// Anonymous shared memory that grows. It takes one descriptor and a few mappings, however much it holds.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>

#include "instep/os/descriptor.hpp"

namespace instep::loader {

using Offset = std::uint64_t;

struct Range {
  Offset start = 0;
  std::uint64_t size = 0;

  [[nodiscard]] Offset end() const { return start + size; }
  bool operator==(const Range&) const = default;
};

// It is made of extents, each as large as all before it. What lies in one never moves.
class Arena {
 public:
  // No extent's first page is given out, so free ranges of two extents never touch.
  static constexpr std::uint64_t kReserved = 4096;

  static Arena create();
  // The other process's view.
  explicit Arena(os::Descriptor memory) : memory_(std::move(memory)) {}
  Arena(Arena&& other) noexcept;
  Arena(const Arena&) = delete;
  Arena& operator=(const Arena&) = delete;
  Arena& operator=(Arena&&) = delete;
  ~Arena();

  [[nodiscard]] int descriptor() const { return memory_.get(); }
  // Adds an extent, and returns its usable part. Only one process may call it.
  Range grow();
  // Throws unless the range lies within one extent.
  std::byte* at(Range range);
  [[nodiscard]] std::optional<Offset> offset_of(const void* address) const;
  // Gives the range's whole pages back to the kernel.
  void discard(Range range);
  // Afterwards it stays as large as it is.
  void close_descriptor();

 private:
  static constexpr int kFirstExtentBits = 22;
  static constexpr int kExtents = 24;

  static Range extent(int number);
  std::byte* map(int number);
  [[nodiscard]] std::uint64_t file_size() const;

  os::Descriptor memory_;
  std::array<std::byte*, kExtents> mapped_{};
  int grown_ = 0;
};

}  // namespace instep::loader
