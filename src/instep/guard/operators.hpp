// The c10d operators that the guard knows, and how to read their arguments.
#pragma once

#include <span>

#include "instep/guard/invocation.hpp"

namespace instep::guard {

class Operator {
 public:
  using Arguments = c10::ArrayRef<c10::IValue>;
  struct Form {
    const char* name;
    journal::Op op;
    // Fills in the steps from the first two arguments, which always hold the tensors.
    void (*read_tensors)(Invocation& call, const Operator& self, Arguments arguments, int size);
  };

  static std::span<const Form> forms();

  // Arguments are found by name, since versions of torch add some.
  Operator(const Form& form, const c10::FunctionSchema& schema);

  [[nodiscard]] std::int64_t form_number() const { return &form_ - forms().data(); }
  [[nodiscard]] c10::intrusive_ptr<c10d::ProcessGroup> group(Arguments arguments) const;
  [[nodiscard]] Invocation read(Arguments arguments, int size) const;

  const std::size_t argument_count;
  const std::size_t return_count;  // the last is the Work; one before it is the first argument again
  const int output_splits;

 private:
  const Form& form_;
  int group_, reduce_, root_, tag_, async_, timeout_, wait_all_;
};

// The Work among an operator's results. Null where it has none, or its backend gave none.
inline WorkPtr work_on(const c10::Stack& stack, std::size_t return_count) {
  if (return_count == 0 || !stack.back().isObject()) {
    return {};
  }
  return c10::static_intrusive_pointer_cast<c10d::Work>(stack.back().toObjectRef().getSlot(0).toCapsule());
}

}  // namespace instep::guard
