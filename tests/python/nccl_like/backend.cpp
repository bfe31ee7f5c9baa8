// The c10d backend: it turns each collective into transfers, and returns at once.

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "communicator.hpp"
#include "streams.hpp"

namespace nccl_like {
namespace {

using Tensors = std::vector<at::Tensor>;
using WorkPtr = c10::intrusive_ptr<c10d::Work>;
using Way = Transfer::Way;

class Work final : public c10d::Work {
 public:
  Work(KernelPtr kernel, Tensors outputs, FuturePtr result, bool blocks)
      : kernel_(std::move(kernel)),
        outputs_(std::move(outputs)),
        result_(std::move(result)),
        blocks_(blocks) {}

  bool isCompleted() override { return kernel_->finished; }
  Tensors result() override { return outputs_; }
  void synchronize() override { Device::get().join_current_stream(kernel_); }
  FuturePtr getFutureResult() override { return result_; }

  // It holds up only the current stream, unless it is a barrier's or has a limit.
  bool wait(std::chrono::milliseconds limit) override {
    synchronize();
    if (blocks_ || limit != kNoTimeout) {
      const auto deadline = limit == kNoTimeout ? Clock::time_point::max() : Clock::now() + limit;
      Device::get().wait_until([&] { return kernel_->finished || Clock::now() > deadline; });
      TORCH_CHECK_WITH(DistBackendError, kernel_->finished, "NCCL operation timed out");
    }
    return true;
  }

  FuturePtr getFuture() override {
    synchronize();
    auto future = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::create(c10::TensorType::get()));
    future->markCompleted(outputs_);
    return future;
  }

 private:
  KernelPtr kernel_;
  Tensors outputs_;
  FuturePtr result_;
  bool blocks_;
};

// The same memory as a flat tensor, which the stream's thread may use and free without the GIL.
at::Tensor flat(const at::Tensor& tensor) {
  TORCH_CHECK_VALUE(tensor.is_non_overlapping_and_dense(), "Tensors must be non-overlapping and dense");
  return at::from_blob(tensor.data_ptr(), {tensor.numel()}, tensor.dtype());
}

at::Tensor fold(const at::Tensor& rows, const c10d::ReduceOp& op) {
  switch (op.op_) {
    case c10d::ReduceOp::SUM:
      return rows.sum(0);
    case c10d::ReduceOp::AVG:
      return rows.sum(0) / rows.size(0);
    case c10d::ReduceOp::PRODUCT:
      return rows.prod(0);
    case c10d::ReduceOp::MIN:
      return rows.amin(0);
    default:
      return rows.amax(0);
  }
}

class Backend final : public c10d::Backend {
 public:
  Backend(StorePtr store, int rank, int size, std::chrono::milliseconds timeout)
      : c10d::Backend(rank, size),
        options_(c10::make_intrusive<Options>("nccl_like", timeout)),
        communicator_(std::move(store), rank, size) {}

  const std::string getBackendName() const override { return options_->backend; }
  c10::intrusive_ptr<Options> getBackendOptions() override { return options_; }
  void setTimeout(std::chrono::milliseconds timeout) override { options_->timeout = timeout; }
  c10d::ErrorType getError() override { return communicator_.error(); }
  void abort() override { communicator_.abort(); }
  void shutdown() override { communicator_.drain(); }
  Communicator& communicator() { return communicator_; }

  bool supportsSplitting() const override { return true; }
  void eagerConnectSingleDevice(at::Device /*device*/) override { communicator_.connect(); }
  c10::intrusive_ptr<c10d::Backend> split(const StorePtr& store, const std::vector<int>& ranks,
                                          const c10::intrusive_ptr<Options>& options) override {
    const auto place = std::ranges::find(ranks, rank_);
    if (place == ranks.end()) {
      return {};
    }
    auto part = c10::make_intrusive<Backend>(store, place - ranks.begin(), ranks.size(), options->timeout);
    part->communicator_.connect();
    return part;
  }

  bool supportsCoalescing() const override { return true; }
  void startCoalescing() override { coalesced_ = std::make_shared<Kernel>(); }
  WorkPtr endCoalescing() override { return launch(std::exchange(coalesced_, nullptr), {}, true); }

  WorkPtr barrier(const c10d::BarrierOptions& options) override {
    const auto kernel = std::make_shared<Kernel>();
    const at::Tensor token = at::zeros(1);
    add_reduction(*kernel, Tensors(size_, token), token, c10d::ReduceOp::SUM);
    kernel->tensors.push_back(token);
    WorkPtr work = launch(kernel, {}, true, true);
    return options.asyncOp || !work->wait() ? work : WorkPtr();
  }

  WorkPtr broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override {
    return call(tensors, {}, options.asyncOp, [&](Kernel& kernel) {
      add_scatter(kernel, Tensors(size_, tensors[0]), tensors[0], options.rootRank);
    });
  }

  WorkPtr allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override {
    return call(tensors, {}, options.asyncOp, [&](Kernel& kernel) {
      for (const at::Tensor& tensor : tensors) {
        add_reduction(kernel, Tensors(size_, tensor), tensor, options.reduceOp);
      }
    });
  }

  WorkPtr allreduce_coalesced(Tensors& tensors, const c10d::AllreduceCoalescedOptions& options) override {
    return allreduce(tensors, options);
  }

  WorkPtr reduce(Tensors& tensors, const c10d::ReduceOptions& options) override {
    const at::Tensor output = rank_ == options.rootRank ? tensors[0] : at::empty_like(tensors[0]);
    return call(tensors, {output}, options.asyncOp, [&](Kernel& kernel) {
      add_reduction(kernel, Tensors(size_, tensors[0]), output, options.reduceOp);
    });
  }

  WorkPtr allgather(std::vector<Tensors>& outputs, Tensors& inputs,
                    const c10d::AllgatherOptions& options) override {
    return call(outputs[0], inputs, options.asyncOp,
                [&](Kernel& kernel) { add_exchange(kernel, Tensors(size_, inputs[0]), outputs[0]); });
  }

  WorkPtr _allgather_base(at::Tensor& output, at::Tensor& input,
                          const c10d::AllgatherOptions& options) override {
    Tensors outputs{output};
    Tensors inputs{input};
    return allgather_into_tensor_coalesced(outputs, inputs, options);
  }

  WorkPtr allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::AllgatherOptions& options) override {
    return call(outputs, inputs, options.asyncOp, [&](Kernel& kernel) {
      for (std::size_t index = 0; index < inputs.size(); ++index) {
        add_exchange(kernel, Tensors(size_, inputs[index]), cut(outputs[index]));
      }
    });
  }

  WorkPtr gather(std::vector<Tensors>& outputs, Tensors& inputs,
                 const c10d::GatherOptions& options) override {
    const bool root = rank_ == options.rootRank;
    return call(root ? outputs[0] : Tensors(), inputs, options.asyncOp, [&](Kernel& kernel) {
      for (int peer = 0; peer < size_; ++peer) {
        add_move(kernel, peer, peer == options.rootRank ? inputs[0] : at::Tensor(),
                 root ? outputs[0][peer] : at::Tensor());
      }
    });
  }

  WorkPtr scatter(Tensors& outputs, std::vector<Tensors>& inputs,
                  const c10d::ScatterOptions& options) override {
    const Tensors parts = rank_ == options.rootRank ? inputs[0] : Tensors();
    return call(outputs, parts, options.asyncOp,
                [&](Kernel& kernel) { add_scatter(kernel, parts, outputs[0], options.rootRank); });
  }

  WorkPtr reduce_scatter(Tensors& outputs, std::vector<Tensors>& inputs,
                         const c10d::ReduceScatterOptions& options) override {
    return call(outputs, inputs[0], options.asyncOp,
                [&](Kernel& kernel) { add_reduction(kernel, inputs[0], outputs[0], options.reduceOp); });
  }

  WorkPtr _reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                               const c10d::ReduceScatterOptions& options) override {
    Tensors outputs{output};
    Tensors inputs{input};
    return reduce_scatter_tensor_coalesced(outputs, inputs, options);
  }

  WorkPtr reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::ReduceScatterOptions& options) override {
    return call(outputs, inputs, options.asyncOp, [&](Kernel& kernel) {
      for (std::size_t index = 0; index < inputs.size(); ++index) {
        add_reduction(kernel, cut(inputs[index]), outputs[index], options.reduceOp);
      }
    });
  }

  WorkPtr alltoall(Tensors& outputs, Tensors& inputs, const c10d::AllToAllOptions& options) override {
    return call(outputs, inputs, options.asyncOp,
                [&](Kernel& kernel) { add_exchange(kernel, inputs, outputs); });
  }

  WorkPtr alltoall_base(at::Tensor& output, at::Tensor& input, std::vector<std::int64_t>& output_rows,
                        std::vector<std::int64_t>& input_rows,
                        const c10d::AllToAllOptions& options) override {
    return call({output}, {input}, options.asyncOp, [&](Kernel& kernel) {
      add_exchange(kernel, input_rows.empty() ? cut(input) : input.split_with_sizes(input_rows),
                   output_rows.empty() ? cut(output) : output.split_with_sizes(output_rows));
    });
  }

  WorkPtr send(Tensors& tensors, int peer, int /*tag*/) override {
    return call({}, tensors, true, [&](Kernel& kernel) { add_move(kernel, peer, tensors[0], {}); });
  }

  WorkPtr recv(Tensors& tensors, int peer, int /*tag*/) override {
    return call(tensors, {}, true, [&](Kernel& kernel) { add_move(kernel, peer, {}, tensors[0]); });
  }

 private:
  WorkPtr call(const Tensors& outputs, const Tensors& inputs, bool async,
               const std::function<void(Kernel&)>& fill) {
    const at::DisableRecordFunctionGuard unhooked;
    const KernelPtr kernel = coalesced_ ? coalesced_ : std::make_shared<Kernel>();
    fill(*kernel);
    kernel->tensors.insert(kernel->tensors.end(), outputs.begin(), outputs.end());
    kernel->tensors.insert(kernel->tensors.end(), inputs.begin(), inputs.end());
    return coalesced_ ? WorkPtr() : launch(kernel, outputs, async);
  }

  // A call that is not async runs on the current stream, and has no Work.
  WorkPtr launch(const KernelPtr& kernel, const Tensors& outputs, bool async, bool blocks = false) {
    if (Device::get().capturing) {
      Device::get().graph.emplace_back([this, kernel] { launch(kernel->again(), {}, false); });
      return {};
    }
    WorkPtr work =
        c10::make_intrusive<Work>(kernel, outputs, communicator_.enqueue(kernel, options_->timeout), blocks);
    return async || !work->wait() ? work : WorkPtr();
  }

  Tensors cut(const at::Tensor& whole) const {
    TORCH_CHECK_VALUE(whole.numel() % size_ == 0, "The tensor must have a part for each rank");
    return flat(whole).view({size_, whole.numel() / size_}).unbind();
  }

  void add_move(Kernel& kernel, int peer, const at::Tensor& out, const at::Tensor& in) const {
    if (peer == rank_) {
      TORCH_CHECK_VALUE(out.defined() == in.defined() && (!in.defined() || in.nbytes() == out.nbytes()),
                        "The tensors' sizes do not fit");
      if (in.defined()) {
        kernel.afterwards.emplace_back(
            [to = flat(in), from = flat(out)] { std::memmove(to.data_ptr(), from.data_ptr(), to.nbytes()); });
      }
      return;
    }
    for (const auto& [way, tensor] : {std::pair(Way::send, out), std::pair(Way::receive, in)}) {
      if (tensor.defined()) {
        kernel.transfers.push_back({way, peer, flat(tensor).data_ptr(), tensor.nbytes()});
      }
    }
  }

  void add_exchange(Kernel& kernel, const Tensors& out, const Tensors& in) const {
    for (int peer = 0; peer < size_; ++peer) {
      add_move(kernel, peer, out.at(peer), in.at(peer));
    }
  }

  void add_scatter(Kernel& kernel, const Tensors& parts, const at::Tensor& output, std::int64_t root) const {
    for (int peer = 0; peer < size_; ++peer) {
      add_move(kernel, peer, rank_ == root ? parts.at(peer) : at::Tensor(),
               peer == root ? output : at::Tensor());
    }
  }

  // Each rank reads its peers' bytes as its own dtype.
  void add_reduction(Kernel& kernel, const Tensors& parts, const at::Tensor& output,
                     const c10d::ReduceOp& op) const {
    TORCH_CHECK_VALUE(op.op_ <= c10d::ReduceOp::MAX, "Cannot use this ReduceOp with nccl_like");
    const at::Tensor rows = at::empty({size_, output.numel()}, output.dtype());
    add_exchange(kernel, parts, rows.unbind());
    kernel.afterwards.emplace_back([rows, op, result = flat(output)] { result.copy_(fold(rows, op)); });
  }

  c10::intrusive_ptr<Options> options_;
  KernelPtr coalesced_;
  Communicator communicator_;
};

Communicator& communicator_of(c10d::ProcessGroup* group) {
  return dynamic_cast<Backend&>(*group->getBackend(c10::DeviceType::CPU)).communicator();
}

}  // namespace

// For ctypes, which spares the compiler pybind11. A group is what its `_id()` gives.
extern "C" {

void nccl_like_start() {
  Device::hook_operators();
  c10::impl::DeviceGuardImplRegistrar(c10::kCPU, new Streams<c10::kCPU>);
}

void nccl_like_install(c10d::ProcessGroup* group, std::int64_t timeout_ms) {
  group->setBackend(c10::DeviceType::CPU, c10d::ProcessGroup::CUSTOM,
                    c10::make_intrusive<Backend>(group->getStore(), group->getRank(), group->getSize(),
                                                 std::chrono::milliseconds(timeout_ms)));
}

void nccl_like_synchronize() { Device::get().synchronize(); }
void nccl_like_cut(c10d::ProcessGroup* group) { communicator_of(group).cut(); }
void nccl_like_fail(c10d::ProcessGroup* group) { communicator_of(group).fail(); }
void nccl_like_capture(bool on) { Device::get().capturing = on; }

void nccl_like_replay() {
  for (const auto& launch : Device::get().graph) {
    launch();
  }
}
}

}  // namespace nccl_like
