// Wraps a Gloo call's Work, so that the journal shows who waits for it and how that ends.
#pragma once

#include <memory>

#include "instep/guard/step_calls.hpp"

namespace instep::guard {

struct WatchedCall {
  std::shared_ptr<rank::Group> group;
  journal::Serial serial;
  journal::Call call;
  std::chrono::milliseconds patience;
  StepPart part;

  // Notes a failure in the journal, and returns the error to raise for it. `own_limit` says that the wait
  // had a timeout of its own, which leaves a collective running.
  [[nodiscard]] std::exception_ptr failed(std::exception_ptr error, bool own_limit = false) const;
};

class WatchedWork final : public c10d::Work {
 public:
  WatchedWork(WorkPtr inner, WatchedCall watched)
      : Work(watched.group->rank, inner->retrieveOpType()),
        inner_(std::move(inner)),
        watched_(std::move(watched)) {}

  bool wait(std::chrono::milliseconds limit) override;
  FuturePtr getFuture() override;

  bool isCompleted() override { return inner_->isCompleted(); }
  [[nodiscard]] bool isSuccess() const override { return inner_->isSuccess(); }
  [[nodiscard]] std::exception_ptr exception() const override { return inner_->exception(); }
  [[nodiscard]] int sourceRank() const override { return inner_->sourceRank(); }
  std::vector<at::Tensor> result() override { return inner_->result(); }
  void synchronize() override { inner_->synchronize(); }
  void blockCurrentStream() override { inner_->blockCurrentStream(); }
  void abort() override { inner_->abort(); }
  FuturePtr getFutureResult() override { return inner_->getFutureResult(); }
  [[nodiscard]] std::uint64_t getSequencenumber() const override { return inner_->getSequencenumber(); }

 private:
  WorkPtr inner_;
  WatchedCall watched_;
};

}  // namespace instep::guard
