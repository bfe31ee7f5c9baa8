// One call of a c10d operator, in a form that is the same for all of an operation's variants.
#pragma once

#include <c10/util/SmallVector.h>

#include <chrono>
#include <optional>

#include "instep/guard/torch_versions.hpp"
#include "instep/journal/call.hpp"

namespace instep::guard {

// The inputs or the outputs of a step: one tensor for each part, or one tensor that is cut into the parts.
struct Side {
  c10::SmallVector<at::Tensor, 1> tensors;
  c10::SmallVector<std::int64_t, 8> cuts;  // the parts' sizes in elements, where one tensor is cut

  [[nodiscard]] std::size_t parts() const { return cuts.empty() ? tensors.size() : cuts.size(); }
  [[nodiscard]] const at::Tensor& tensor_of(std::size_t part) const {
    return tensors[cuts.empty() ? part : 0];
  }
  [[nodiscard]] std::uint64_t elements(std::size_t part) const {
    return cuts.empty() ? tensors[part].numel() : cuts[part];
  }
  [[nodiscard]] std::uint64_t bytes(std::size_t part) const {
    return elements(part) * tensor_of(part).element_size();
  }
};

// A coalesced call has several. Calls that work in place have only outputs.
struct Step {
  Side inputs;
  Side outputs;
};

struct Invocation {
  journal::Op op = journal::Op::barrier;
  c10::SmallVector<Step, 1> steps;
  journal::Rank root = 0;
  std::int64_t tag = 0;
  c10::intrusive_ptr<c10d::ReduceOp> reduce;
  std::optional<std::chrono::milliseconds> timeout;
  bool async = true;
  bool name_all_missing = true;  // monitored_barrier's `wait_all_ranks`
  // A form that only the real backend knows, such as several tensors for each rank.
  bool foreign = false;
  c10::Device device = c10::kCPU;
};

journal::DType dtype_of(at::ScalarType type);
c10d::ReduceOp::RedOpType torch_op_of(journal::ReduceOp op);

// Throws a ValueError that names what is wrong with the arguments.
void validate(const Invocation& call, journal::Rank rank, int size);

// What the ranks must agree on. It accepts calls that `validate` would refuse.
journal::Call describe(const Invocation& call, journal::Rank rank);

// What the call's future holds.
std::vector<at::Tensor> results_of(const Invocation& call);

}  // namespace instep::guard
