// What a GPU would give: calls that are still in flight, a current stream, and a host that blocks on their
// results.
#pragma once

#include <ATen/record_function.h>
#include <c10/util/env.h>
#include <pthread.h>

#include <condition_variable>
#include <mutex>
#include <set>
#include <thread>
#include <torch/csrc/distributed/c10d/Work.hpp>

#include "wire.hpp"

namespace nccl_like {

struct Kernel {
  std::vector<at::Tensor> tensors;  // all that it reads or writes
  std::vector<Transfer> transfers;
  std::vector<std::function<void()>> afterwards;
  std::vector<std::shared_ptr<Kernel>> after;
  std::atomic<bool> finished = false;

  [[nodiscard]] std::shared_ptr<Kernel> again() const {
    return std::shared_ptr<Kernel>(new Kernel{tensors, transfers, afterwards});
  }
};
using KernelPtr = std::shared_ptr<Kernel>;
using Kernels = std::vector<KernelPtr>;

class Device {
 public:
  static Device& get() { return *instance(); }

  // The kernel starts after all that the current stream holds.
  void launch(const KernelPtr& kernel) {
    std::vector<at::Tensor> unused;  // freed on the caller's thread, since that may need the GIL
    const std::lock_guard lock(mutex_);
    std::erase_if(in_flight_, [&](const KernelPtr& old) {
      const bool finished = old->finished;
      if (finished) {
        std::ranges::move(std::exchange(old->tensors, {}), std::back_inserter(unused));
        old->after.clear();
      }
      return finished;
    });
    std::erase_if(current_stream_, [](const KernelPtr& old) { return old->finished.load(); });
    kernel->after.assign(current_stream_.begin(), current_stream_.end());
    in_flight_.push_back(kernel);
  }

  void join_current_stream(const KernelPtr& kernel) {
    const std::lock_guard lock(mutex_);
    current_stream_.insert(kernel);
  }

  Kernels current_stream() {
    const std::lock_guard lock(mutex_);
    return {current_stream_.begin(), current_stream_.end()};
  }

  void finish(Kernel& kernel) {
    const std::lock_guard lock(mutex_);
    kernel.finished = true;
    changed_.notify_all();
  }

  template <typename Condition>
  void wait_until(Condition condition) {
    std::unique_lock lock(mutex_);
    while (!condition()) {
      if (spins_) {
        lock.unlock();
        std::this_thread::yield();
        lock.lock();
      } else {
        changed_.wait_for(lock, std::chrono::milliseconds(20));
      }
    }
  }

  void synchronize() {
    wait_until([&] { return all_finished(in_flight_); });
  }

  static bool all_finished(const auto& kernels) {
    return std::ranges::all_of(kernels, [](const KernelPtr& kernel) { return kernel->finished.load(); });
  }

  // CPU operators run at once, so one that touches a tensor in flight must wait for it.
  static void hook_operators() {
    const auto before = [](const at::RecordFunction& call) -> std::unique_ptr<at::ObserverContext> {
      get().before_operator(call.name(), call.inputs());
      return nullptr;
    };
    at::addGlobalCallback(
        at::RecordFunctionCallback(before).needsInputs(true).scopes({at::RecordScope::FUNCTION}));
    pthread_atfork(nullptr, nullptr, [] { instance() = new Device; });
  }

  std::atomic<bool> capturing = false;
  std::atomic<bool> runs_ahead = false;
  static inline std::atomic<bool> hosts_tensors = true;  // they are CPU tensors, and not on the pretend GPU
  std::vector<std::function<void()>> graph;

 private:
  static Device*& instance() {
    static auto* device = new Device;
    return device;
  }

  void before_operator(std::string_view name, c10::ArrayRef<const c10::IValue> inputs) {
    static const std::set<std::string_view> kViews = {"aten::as_strided", "aten::view",        "aten::slice",
                                                      "aten::select",     "aten::narrow",      "aten::t",
                                                      "aten::empty_like", "aten::is_alias_of", "aten::split"};
    if (hosts_tensors && name.starts_with("aten::") && !kViews.contains(name)) {
      const bool to_host = name == "aten::item";
      wait_until([&] {
        return (!to_host || all_finished(current_stream_)) &&
               std::ranges::none_of(inputs, [&](const c10::IValue& input) { return in_flight(input); });
      });
    }
  }

  bool in_flight(const c10::IValue& value) const {
    if (value.isList()) {
      return std::ranges::any_of(value.toListRef(), [&](const c10::IValue& item) { return in_flight(item); });
    }
    if (!value.isTensor() || !value.toTensor().has_storage()) {
      return false;
    }
    return std::ranges::any_of(in_flight_, [&](const KernelPtr& kernel) {
      return !kernel->finished && std::ranges::any_of(kernel->tensors, [&](const at::Tensor& tensor) {
        return tensor.storage().is_alias_of(value.toTensor().storage());
      });
    });
  }

  const bool spins_ = c10::utils::has_env("NCCL_LIKE_SPINS");
  std::mutex mutex_;
  std::condition_variable changed_;
  Kernels in_flight_;
  std::set<KernelPtr> current_stream_;
};

}  // namespace nccl_like
