// The memory and the operators of the pretend GPU. gpu.py says how it behaves.

#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <c10/core/impl/alloc_cpu.h>
#include <c10/util/ScopeExit.h>
#include <torch/library.h>

#include "gpu_streams.hpp"

namespace nccl_like {
namespace {

constexpr int kUnwritten = 0xff;  // NaN in every type of float

thread_local bool in_operator = false;

at::Generator& device_generator() {
  static auto* generator = new at::Generator;
  return *generator;
}

class Memory final : public c10::Allocator {
 public:
  c10::DataPtr allocate(std::size_t bytes) override {
    void* data = bytes == 0 ? nullptr : std::memset(c10::alloc_cpu(bytes), kUnwritten, bytes);
    return {data, data, c10::free_cpu, GpuStreams::current_device()};
  }
  void copy_data(void* to, const void* from, std::size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
};

void reserve(const c10::Storage& storage, std::size_t bytes) {
  const c10::DeviceGuard on_its_device(storage.device());
  c10::DataPtr larger = storage.allocator()->allocate(bytes);
  std::memcpy(larger.get(), storage.data(), std::min(bytes, storage.nbytes()));
  storage.set_data_ptr_noswap(std::move(larger));
  storage.set_nbytes(bytes);
}

class PinnedMemory final : public c10::Allocator {
 public:
  static bool holds(const void* data) {
    const std::lock_guard lock(mutex_);
    return blocks_.contains(data);
  }

  c10::DataPtr allocate(std::size_t bytes) override {
    void* data = c10::alloc_cpu(bytes);
    const std::lock_guard lock(mutex_);
    blocks_.insert(data);
    return {data, data, release, c10::kCPU};
  }
  void copy_data(void* to, const void* from, std::size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }

 private:
  static void release(void* data) {
    const std::lock_guard lock(mutex_);
    blocks_.erase(data);
    c10::free_cpu(data);
  }

  static inline std::mutex mutex_;
  static inline std::set<const void*>& blocks_ = *new std::set<const void*>;
};

class Hooks final : public at::PrivateUse1HooksInterface {
 public:
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex /*device*/) const override { return true; }
  c10::Allocator* getPinnedMemoryAllocator() const override { return pinned_; }
  bool isPinnedPtr(const void* data) const override { return PinnedMemory::holds(data); }
  at::Generator getNewGenerator(c10::DeviceIndex /*device*/) const override {
    return at::detail::createCPUGenerator();
  }
  void resizePrivateUse1Bytes(const c10::Storage& storage, std::size_t bytes) const override {
    reserve(storage, bytes);
  }

 private:
  c10::Allocator* pinned_ = new PinnedMemory;
};

at::Tensor empty_strided(c10::IntArrayRef size, c10::IntArrayRef stride, std::optional<at::ScalarType> dtype,
                         std::optional<at::Layout> /*layout*/, std::optional<at::Device> device,
                         std::optional<bool> /*pinned*/) {
  const c10::OptionalDeviceGuard on_that_device(device);
  return at::detail::empty_strided_generic(size, stride, c10::GetAllocator(c10::kPrivateUse1),
                                           c10::DispatchKeySet(c10::DispatchKey::PrivateUse1),
                                           c10::dtype_or_default(dtype));
}

at::Tensor empty(c10::IntArrayRef size, std::optional<at::ScalarType> dtype,
                 std::optional<at::Layout> /*layout*/, std::optional<at::Device> device,
                 std::optional<bool> /*pinned*/, std::optional<at::MemoryFormat> format) {
  const c10::OptionalDeviceGuard on_that_device(device);
  return at::detail::empty_generic(size, c10::GetAllocator(c10::kPrivateUse1),
                                   c10::DispatchKeySet(c10::DispatchKey::PrivateUse1),
                                   c10::dtype_or_default(dtype), format);
}

const at::Tensor& resize(const at::Tensor& self, c10::IntArrayRef size,
                         std::optional<at::MemoryFormat> /*format*/) {
  if (self.sizes() != size) {
    self.unsafeGetTensorImpl()->set_sizes_contiguous(size);
    const std::size_t needed = (self.storage_offset() + self.numel()) * self.itemsize();
    if (needed > self.storage().nbytes()) {
      reserve(self.storage(), needed);
    }
  }
  return self;
}

at::Tensor in_host_memory(const at::Tensor& tensor) {
  return tensor.is_cpu() ? tensor
                         : at::from_blob(tensor.data_ptr(), tensor.sizes(), tensor.strides(),
                                         tensor.options().device(at::kCPU));
}

// Every operator moves its data through here.
at::Tensor transfer(const at::Tensor& from, const at::Tensor& to, bool non_blocking) {
  const bool holds_up_host = !in_operator && !non_blocking && (from.is_cpu() || to.is_cpu());
  const Kernels before = GpuStreams::on_current_stream();
  Device& device = Device::get();
  device.wait_until([&] { return Device::all_finished(before) || (device.runs_ahead && !holds_up_host); });
  if (Device::all_finished(before) || (in_operator && to.is_cpu())) {
    in_host_memory(to).copy_(in_host_memory(from));
  }
  return to;
}

at::Tensor resize_and_copy(const at::Tensor& from, const at::Tensor& to) {
  return transfer(from, to.resize_(from.sizes()), false);
}

at::Scalar item(const at::Tensor& self) { return self.cpu().item(); }

// The usual operator does not declare that it changes the running statistics.
std::tuple<at::Tensor, at::Tensor, at::Tensor> batch_norm(const at::Tensor& input,
                                                          const std::optional<at::Tensor>& weight,
                                                          const std::optional<at::Tensor>& bias,
                                                          const std::optional<at::Tensor>& running_mean,
                                                          const std::optional<at::Tensor>& running_variance,
                                                          bool training, double momentum, double epsilon) {
  at::Tensor mean = running_mean.value_or(at::Tensor());
  at::Tensor variance = running_variance.value_or(at::Tensor());
  return at::_native_batch_norm_legit(input, weight, bias, mean, variance, training, momentum, epsilon);
}

void require_one_device(const c10::IValue& value, std::optional<c10::Device>& device) {
  if (value.isTensorList()) {
    for (const c10::IValue& item : value.toListRef()) {
      require_one_device(item, device);
    }
  } else if (value.isTensor()) {
    const at::Tensor& tensor = value.toTensor();
    if (tensor.defined() && !(tensor.is_cpu() && tensor.dim() == 0)) {
      TORCH_CHECK(device.value_or(tensor.device()) == tensor.device(),
                  "Expected all tensors to be on the same device, but found ", tensor.device(),
                  " and another");
      device = tensor.device();
    }
  }
}

void run_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  std::optional<c10::Device> device;
  const auto& arguments = op.schema().arguments();
  for (std::size_t index = 0; index < arguments.size(); ++index) {
    c10::IValue& value = torch::jit::peek(*stack, index, arguments.size());
    require_one_device(value, device);
    if (arguments[index].name() == "generator" && value.isNone()) {
      value = device_generator();
    }
  }
  const auto leave = c10::make_scope_exit([was = std::exchange(in_operator, true)] { in_operator = was; });
  at::native::cpu_fallback(op, stack);
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("resize_", resize);
  library.impl("_copy_from", transfer);
  library.impl("_copy_from_and_resize", resize_and_copy);
  library.impl("_local_scalar_dense", item);
  library.impl("native_batch_norm", batch_norm);
  library.impl("native_dropout", at::native::native_dropout_cpu);
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("view", at::native::view);
  library.impl("_reshape_alias", at::native::_reshape_alias);
  library.impl("set_.source_Tensor", at::native::set_tensor_);
  library.impl("set_.source_Storage", at::native::set_);
  library.impl("set_.source_Storage_storage_offset", at::native::set_storage_cpu_);
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<run_on_host>());
}

}  // namespace

// `generator` is the `_cdata` of a torch.Generator.
extern "C" void nccl_like_start_gpu(c10::GeneratorImpl* generator) {
  device_generator() = at::Generator(c10::intrusive_ptr<c10::GeneratorImpl>::reclaim_copy(generator));
  Device::hosts_tensors = false;
  c10::SetAllocator(c10::kPrivateUse1, new Memory);
  c10::impl::DeviceGuardImplRegistrar(c10::kPrivateUse1, new GpuStreams);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
}

extern "C" void nccl_like_run_ahead() {
  Device::get().synchronize();
  Device::get().runs_ahead = true;
}

}  // namespace nccl_like
