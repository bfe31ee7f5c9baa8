// Makes the calls inside `job.step()` a part of its transaction.
#pragma once

#include "instep/guard/errors.hpp"
#include "instep/guard/operators.hpp"
#include "instep/rank/transaction.hpp"

namespace instep::guard {

// The step that a call belongs to, if any.
class StepPart {
 public:
  StepPart() = default;
  // Announces the call, which must follow. Throws an echo if the step is lost.
  StepPart(const Operator& known, const Invocation& call, const rank::Group& group,
           const journal::Record& record);

  explicit operator bool() const { return admitted_.step != 0; }
  // `work` is null where the backend gives none.
  void started(WorkPtr work) const;
  void threw() const;

  // The error for a call that has finished with drained data. Otherwise null.
  [[nodiscard]] std::exception_ptr echo_if_drained() const;
  void throw_if_drained() const;

 private:
  std::shared_ptr<rank::Transaction> transaction_;
  rank::Admitted admitted_;
  c10::Device device_ = c10::kCPU;
  bool message_ = false;
};

}  // namespace instep::guard
