// Anonymous shared memory. It has no name to leak, needs no room in /dev/shm, and costs nothing until
// touched.
#pragma once

#include <cstddef>

#include "instep/os/descriptor.hpp"

namespace instep::os {

inline constexpr std::size_t kCacheLine = 64;

inline void prefetch_for_writing(const void* address) {
#if defined(__x86_64__)
  // The builtin gives this instruction only to builds for newer processors, though all accept it.
  asm volatile("prefetchw %0" : : "m"(*static_cast<const char*>(address)));
#else
  __builtin_prefetch(address, 1);
#endif
}

// Zeroed, and sealed against resizing. `label` shows in /proc/PID/maps.
Descriptor create_shared_memory(const char* label, std::size_t bytes);

class Mapping {
 public:
  explicit Mapping(const Descriptor& memory);
  Mapping(Mapping&& other) noexcept : data_(std::exchange(other.data_, nullptr)), size_(other.size_) {}
  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;
  Mapping& operator=(Mapping&&) = delete;
  ~Mapping();

  [[nodiscard]] std::byte* data() const { return data_; }
  [[nodiscard]] std::size_t size() const { return size_; }

  template <typename T>
  [[nodiscard]] T& at(std::size_t offset) const {
    return *reinterpret_cast<T*>(data_ + offset);
  }

 private:
  std::byte* data_ = nullptr;
  std::size_t size_ = 0;
};

}  // namespace instep::os
