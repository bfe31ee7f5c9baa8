// The differences between torch's versions, and every use of its C++ that is not meant for the public.
#pragma once

#include <ATen/record_function.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <dlfcn.h>
#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

namespace instep::guard {

using WorkPtr = c10::intrusive_ptr<c10d::Work>;
using FuturePtr = c10::intrusive_ptr<c10::ivalue::Future>;

// Runs ATen's kernels directly: no autograd, no version bumps, no modes, whichever thread this is.
class PlainTensors {
  c10::impl::ForceDispatchKeyGuard keys_{
      c10::DispatchKeySet(c10::DispatchKey::BackendSelect),
      c10::default_excluded_set | c10::autograd_dispatch_keyset_with_ADInplaceOrView};
};

inline at::Tensor times_premul_factor(const at::Tensor& tensor, const c10d::ReduceOp& op) {
  // Newer versions keep this name as an alias.
  const auto* factor = static_cast<const c10d::NCCLPreMulSumSupplement*>(op.supplement_.get());
  TORCH_CHECK_VALUE(factor != nullptr, "ReduceOp.PREMUL_SUM needs a factor");
  return factor->tensor_factor.defined() ? tensor * factor->tensor_factor.cpu().reshape({})
                                         : tensor * factor->double_factor;
}

template <typename Backend, typename... Arguments>
WorkPtr all_to_all_single(Backend& backend, Arguments&... arguments) {
  if constexpr (requires { backend.all_to_all_single(arguments...); }) {
    return backend.all_to_all_single(arguments...);
  } else {
    return backend.alltoall_base(arguments...);
  }
}

// Null where CUDA's driver is not loaded.
template <typename Function>
Function* cuda_driver_function(const char* name) {
  void* driver = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
  return driver == nullptr ? nullptr : reinterpret_cast<Function*>(dlsym(driver, name));
}

// Whether the device's current stream records a graph, and so runs nothing now.
template <typename Stream = c10::Stream>
bool is_capturing(c10::Device device) {
  const Stream stream = c10::impl::VirtualGuardImpl(device.type()).getStream(device);
  if constexpr (requires { stream.is_capturing(); }) {
    return stream.is_capturing();
  } else {
    if (!device.is_cuda()) {
      return false;
    }
    static const auto query = cuda_driver_function<int(void*, int*)>("cuStreamIsCapturing");
    int status = 0;
    return query != nullptr && query(stream.native_handle(), &status) == 0 && status != 0;
  }
}

// By default, one thread's query of an event spoils the graph that another captures. This exempts the calling
// thread, as NCCL's watchdog is. False if it cannot.
inline bool may_query_events(c10::Device device) {
  if (!device.is_cuda()) {
    return true;
  }
  static const auto exchange = cuda_driver_function<int(int*)>("cuThreadExchangeStreamCaptureMode");
  int thread_local_mode = 1;
  return exchange != nullptr && exchange(&thread_local_mode) == 0;
}

// Its implementations are named "nccl", "nccl2" and "nccl-lazy".
inline bool is_nccl(const c10d::Backend& backend) { return backend.getBackendName().starts_with("nccl"); }

// Differs for each backward pass, and is negative outside of one.
inline int current_backward_pass() { return torch::autograd::get_current_graph_task_id(); }

// DDP's reducer hangs on these nodes.
inline bool accumulating_gradient() {
  const auto node = torch::autograd::get_current_node();
  return node != nullptr && node->name() == "torch::autograd::AccumulateGrad";
}

// Runs before DDP's own callback, which waits for the buckets.
inline void at_end_of_backward(std::function<void()> callback) {
  torch::autograd::Engine::get_default_engine().queue_callback(std::move(callback));
}

// What `ProcessGroup._id()` gives in Python.
inline std::uintptr_t handle_of(const c10d::ProcessGroup& group) {
  return static_cast<std::uintptr_t>(group.getID());
}

inline c10::intrusive_ptr<c10d::ProcessGroup> group_of(std::uintptr_t handle) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr): the id is the address
  return c10::intrusive_ptr<c10d::ProcessGroup>::reclaim_copy(reinterpret_cast<c10d::ProcessGroup*>(handle));
}

// A PREMUL_SUM gets the factor 1.
inline c10::intrusive_ptr<c10d::ReduceOp> reduce_op_numbered(std::int64_t number) {
  auto op = c10::make_intrusive<c10d::ReduceOp>();
  op->op_ = static_cast<c10d::ReduceOp::RedOpType>(number);
  if (op->op_ == c10d::ReduceOp::PREMUL_SUM) {
    op->supplement_ = c10::make_intrusive<c10d::NCCLPreMulSumSupplement>(1.0);
  }
  return op;
}

// It is read at each call, since the program may change it.
inline std::chrono::milliseconds timeout_of(c10d::Backend& backend) {
  return backend.getBackendOptions()->timeout;
}

}  // namespace instep::guard
