// A call that runs on the shared-memory transport, alone or as one of two levels, as torch sees it.
#pragma once

#include <memory>

#include "instep/collective/two_levels.hpp"
#include "instep/guard/staging.hpp"
#include "instep/guard/step_calls.hpp"

namespace instep::guard {

class SharedWork final : public c10d::Work, private collective::Request {
 public:
  // `patience` is the timeout that the user chose, or else the largest duration.
  SharedWork(std::shared_ptr<rank::Group> group, Invocation invocation, const journal::Call& described,
             std::chrono::milliseconds patience, StepPart part);

  // Records the call and queues it. Follow it with `settle` or the transport's `run_in_background`.
  void start(const journal::Record& record);
  // Waits, but leaves an error for `wait` to throw.
  bool settle(std::chrono::milliseconds limit = std::chrono::milliseconds::max());
  void help() { group_->transport->help(*this); }

  bool wait(std::chrono::milliseconds limit) override;
  [[nodiscard]] int sourceRank() const override { return source; }
  std::vector<at::Tensor> result() override { return results_of(invocation_); }
  FuturePtr getFuture() override;
  FuturePtr getFutureResult() override { return outcome_of(*getFuture()); }
  void abort() override { group_->transport->break_group(collective::Reason::closed); }

 private:
  void plan_two_levels();
  std::exception_ptr note_failure();
  void on_success() noexcept override;
  void on_done() noexcept override;
  void complete(c10::ivalue::Future& future);

  std::shared_ptr<rank::Group> group_;
  Invocation invocation_;
  Staging staging_;
  c10::SmallVector<std::unique_ptr<collective::Algorithm>, 1> algorithms_;
  c10::SmallVector<collective::Algorithm*, 1> step_list_;
  std::unique_ptr<collective::TwoLevels> two_levels_;
  std::chrono::milliseconds patience_;
  StepPart part_;
  journal::Serial serial_{};
  c10::intrusive_ptr<SharedWork> self_;  // the user may drop the Work while it runs
  std::exception_ptr error_;
  FuturePtr future_;  // made on request; guarded by `mutex_`, as is `ended_`
  bool ended_ = false;
};

}  // namespace instep::guard
