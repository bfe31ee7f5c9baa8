#include "instep/loader/arena.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <algorithm>
#include <bit>
#include <stdexcept>

namespace instep::loader {

Arena Arena::create() {
  Arena arena(
      os::Descriptor(os::checked(memfd_create("instep-batches", MFD_CLOEXEC), "create shared memory")));
  os::checked(ftruncate(arena.descriptor(), static_cast<off_t>(extent(0).end())), "size shared memory");
  return arena;
}

Arena::Arena(Arena&& other) noexcept
    : memory_(std::move(other.memory_)), mapped_(std::exchange(other.mapped_, {})), grown_(other.grown_) {}

Arena::~Arena() {
  for (int number = 0; number < kExtents; ++number) {
    if (mapped_[number] != nullptr) {
      munmap(mapped_[number], extent(number).size);
    }
  }
}

Range Arena::extent(int number) {
  const Offset end = Offset{1} << (kFirstExtentBits + number);
  return number == 0 ? Range{0, end} : Range{end / 2, end / 2};
}

Range Arena::grow() {
  if (grown_ == kExtents) {
    throw std::bad_alloc();
  }
  const Range added = extent(grown_);
  os::checked(ftruncate(memory_.get(), static_cast<off_t>(added.end())), "enlarge shared memory");
  ++grown_;
  return {added.start + kReserved, added.size - kReserved};
}

std::uint64_t Arena::file_size() const {
  struct stat status {};
  return fstat(memory_.get(), &status) == 0 ? static_cast<std::uint64_t>(status.st_size) : 0;
}

std::byte* Arena::map(int number) {
  const Range range = extent(number);
  if (range.end() > file_size()) {
    throw std::runtime_error("a loader's shared memory has been overwritten");
  }
  void* address = mmap(nullptr, range.size, PROT_READ | PROT_WRITE, MAP_SHARED, memory_.get(),
                       static_cast<off_t>(range.start));
  os::checked(address == MAP_FAILED ? -1 : 0, "map shared memory");
  // A core dump would otherwise touch every page.
  madvise(address, range.size, MADV_DONTDUMP);
  return mapped_[number] = static_cast<std::byte*>(address);
}

std::byte* Arena::at(Range range) {
  const auto number = static_cast<int>(std::bit_width(range.start >> kFirstExtentBits));
  if (number >= kExtents || range.size > extent(number).end() - range.start) {
    throw std::runtime_error("a loader's shared memory has been overwritten");
  }
  return (mapped_[number] != nullptr ? mapped_[number] : map(number)) + (range.start - extent(number).start);
}

std::optional<Offset> Arena::offset_of(const void* address) const {
  for (int number = 0; number < grown_; ++number) {
    const auto distance =
        reinterpret_cast<std::uintptr_t>(address) - reinterpret_cast<std::uintptr_t>(mapped_[number]);
    if (mapped_[number] != nullptr && distance < extent(number).size) {
      return extent(number).start + distance;
    }
  }
  return std::nullopt;
}

void Arena::discard(Range range) {
  static const auto page = static_cast<std::uint64_t>(sysconf(_SC_PAGESIZE));
  for (int number = 0; number < kExtents; ++number) {
    const Range whole = extent(number);
    const Offset start = (std::max(range.start, whole.start) + page - 1) / page * page;
    const Offset end = std::min(range.end(), whole.end()) / page * page;
    if (mapped_[number] != nullptr && start < end) {
      madvise(mapped_[number] + (start - whole.start), end - start, MADV_REMOVE);
    }
  }
}

void Arena::close_descriptor() {
  // An extent that is not mapped could not be discarded, and would last as long as the others.
  const std::uint64_t size = file_size();
  for (int number = 0; number < kExtents && extent(number).end() <= size; ++number) {
    if (mapped_[number] == nullptr) {
      fallocate(memory_.get(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE,
                static_cast<off_t>(extent(number).start), static_cast<off_t>(extent(number).size));
    }
  }
  memory_.close();
}

}  // namespace instep::loader
