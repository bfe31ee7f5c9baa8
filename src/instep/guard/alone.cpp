#include "instep/guard/alone.hpp"

#include "instep/guard/errors.hpp"

namespace instep::guard {
namespace {

class FinishedWork final : public c10d::Work {
 public:
  FinishedWork(std::vector<at::Tensor> results, c10::Device device)
      : results_(std::move(results)),
        future_(c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors(),
                                                         std::vector(device.is_cpu() ? 0 : 1, device))) {
    future_->markCompleted(results_);
    finish();
  }

  std::vector<at::Tensor> result() override { return results_; }
  FuturePtr getFuture() override { return future_; }
  FuturePtr getFutureResult() override { return outcome_of(*future_); }

 private:
  std::vector<at::Tensor> results_;
  FuturePtr future_;
};

}  // namespace

WorkPtr run_alone(const Invocation& call) {
  constexpr const char* kWhy = ": job.once and job.evaluate run their function as a group of one";
  TORCH_CHECK_VALUE(call.op != journal::Op::send && call.op != journal::Op::recv, name_of(call.op),
                    " has no peer", kWhy);
  const PlainTensors plain;
  for (const Step& step : call.steps) {
    const auto& inputs = step.inputs.tensors;
    const auto& outputs = step.outputs.tensors;
    if (!inputs.empty()) {
      TORCH_CHECK_VALUE(inputs.size() == 1 && outputs.size() == 1 && inputs[0].numel() == outputs[0].numel(),
                        name_of(call.op), " must be sized by dist.get_world_size() where it is called", kWhy);
      outputs[0].copy_(inputs[0].reshape(outputs[0].sizes()));
    }
    for (const at::Tensor& output : outputs) {
      if (call.reduce && call.reduce->op_ == c10d::ReduceOp::PREMUL_SUM) {
        output.copy_(times_premul_factor(output, *call.reduce));
      }
    }
  }
  return c10::make_intrusive<FinishedWork>(results_of(call), call.device);
}

}  // namespace instep::guard
