// Lets a Job look into torch's objects in every step, at a tenth of the cost of asking through Python.
#pragma once

#include <cstdint>
#include <string_view>

namespace instep::rank {

// A tensor is given as the address of its TensorImpl.
struct TorchReader {
  // A digest of its memory's address, element type, shape and strides. It is 0 if there is no such memory.
  std::uint64_t (*form_of)(const void* tensor);
  // It counts changes in place.
  std::uint32_t (*version_of)(const void* tensor);
  // Memory that changes whenever the state of the default CPU generator does.
  std::string_view (*cpu_generator)();

  static void install(const TorchReader& reader);
  // Null in a process with no guard.
  static const TorchReader* installed();
};

}  // namespace instep::rank
