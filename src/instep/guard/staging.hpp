// Turns a call's tensors into plain runs of bytes, copying only those that are not such runs already.
#pragma once

#include <functional>

#include "instep/collective/reductions.hpp"
#include "instep/guard/invocation.hpp"

namespace instep::guard {

struct StagedStep {
  // One for each part. A call that works in place has one output; a rank that is not the root has none
  // on the root's side.
  c10::SmallVector<collective::Input, 4> inputs;
  c10::SmallVector<collective::Output, 4> outputs;
  // For reductions: what the kernels are to do, after complex, float8 and PREMUL_SUM are dealt with.
  at::ScalarType type = at::kByte;
  journal::ReduceOp reduce = journal::ReduceOp::none;

  [[nodiscard]] collective::Reducer reducer() const { return {dtype_of(type), reduce}; }
};

class Staging {
 public:
  // Throws, before any data has moved, if the reduction has no meaning for the dtype.
  Staging(const Invocation& call, journal::ReduceOp reduce, journal::Rank rank);

  c10::SmallVector<StagedStep, 1> steps;

  // Memory that lives as long as this.
  collective::Output scratch(std::size_t bytes);
  // Adds work to `finish`, which does the latest first.
  void before_finish(std::function<void()> action) { actions_.push_back(std::move(action)); }
  // Turns a sum into an average. Integers truncate.
  void divide_before_finish(collective::Output sum, at::ScalarType type, int ranks);
  // Brings the results to the user's tensors.
  void finish();

 private:
  at::Tensor dense_input(const Invocation& call, const at::Tensor& tensor, at::ScalarType type,
                         bool force_copy);
  at::Tensor dense_output(const Invocation& call, const at::Tensor& tensor, at::ScalarType type,
                          journal::Rank rank);
  void pack(const Invocation& call, const Side& side, StagedStep& staged);
  void stage(const Invocation& call, const Step& step, StagedStep& staged, journal::Rank rank);

  std::vector<at::Tensor> copies_;
  std::vector<std::function<void()>> actions_;
};

inline collective::Output bytes_of(const at::Tensor& dense) {
  return {static_cast<std::byte*>(dense.data_ptr()), dense.nbytes()};
}

inline at::Tensor tensor_over(collective::Input bytes, at::ScalarType type = at::kByte) {
  const auto elements = static_cast<std::int64_t>(bytes.size() / c10::elementSize(type));
  return bytes.empty() ? at::empty({0}, at::dtype(type))
                       : at::from_blob(const_cast<std::byte*>(bytes.data()), {elements}, at::dtype(type));
}

}  // namespace instep::guard
