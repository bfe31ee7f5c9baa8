#include "instep/os/shared_memory.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

namespace instep::os {

Descriptor create_shared_memory(const char* label, std::size_t bytes) {
  Descriptor memory(checked(memfd_create(label, MFD_CLOEXEC | MFD_ALLOW_SEALING), "create shared memory"));
  checked(ftruncate(memory.get(), static_cast<off_t>(bytes)), "size shared memory");
  checked(fcntl(memory.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW), "seal shared memory");
  return memory;
}

Mapping::Mapping(const Descriptor& memory) {
  struct stat status {};
  checked(fstat(memory.get(), &status), "measure shared memory");
  size_ = static_cast<std::size_t>(status.st_size);
  void* address = mmap(nullptr, size_, PROT_READ | PROT_WRITE, MAP_SHARED, memory.get(), 0);
  checked(address == MAP_FAILED ? -1 : 0, "map shared memory");
  data_ = static_cast<std::byte*>(address);
  // A core dump would otherwise touch every page.
  madvise(address, size_, MADV_DONTDUMP);
}

Mapping::~Mapping() {
  if (data_ != nullptr) {
    munmap(data_, size_);
  }
}

}  // namespace instep::os
