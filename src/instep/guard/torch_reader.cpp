// The guard's side of rank::TorchReader.

#include "instep/rank/torch_reader.hpp"

#include <ATen/CPUGeneratorImpl.h>
#include <c10/core/TensorImpl.h>

#include <algorithm>

namespace instep::guard {
namespace {

std::uint64_t form_of_tensor(const void* tensor) {
  const auto& impl = *static_cast<const c10::TensorImpl*>(tensor);
  if (impl.is_python_dispatch() || impl.is_nested() || !impl.has_storage()) {
    return 0;
  }
  std::uint64_t digest = 0;
  const auto add = [&digest](std::uint64_t value) {
    digest = (digest ^ value) * 0x9e3779b97f4a7c15;
    digest ^= digest >> 32;
  };
  add(reinterpret_cast<std::uintptr_t>(impl.unsafe_storage().data()));
  add(impl.storage_offset());
  add(static_cast<std::uint64_t>(impl.dtype().toScalarType()));
  std::ranges::for_each(impl.sizes(), add);
  std::ranges::for_each(impl.strides(), add);
  return digest | 1;
}

std::uint32_t version_of_tensor(const void* tensor) {
  const c10::VariableVersion& counter = static_cast<const c10::TensorImpl*>(tensor)->version_counter();
  return counter.enabled() ? counter.current_version() : 0;
}

std::string_view memory_of_cpu_generator() {
  const auto* generator = at::detail::getDefaultCPUGenerator().get<at::CPUGeneratorImpl>();
  return {reinterpret_cast<const char*>(generator), sizeof(*generator)};
}

constexpr rank::TorchReader kTorchReader{form_of_tensor, version_of_tensor, memory_of_cpu_generator};
[[maybe_unused]] const bool kReaderIsInstalled = (rank::TorchReader::install(kTorchReader), true);

}  // namespace
}  // namespace instep::guard
