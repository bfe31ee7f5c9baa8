#include "instep/guard/invocation.hpp"

#include <ATen/MemoryOverlap.h>

namespace instep::guard {
namespace {

using journal::DType;
using journal::Op;

// In torch's order.
constexpr auto kReduceOps = [] {
  using enum journal::ReduceOp;
  return std::array{sum, avg, product, min, max, band, bor, bxor, premul_sum};
}();

journal::ReduceOp reduce_op_of(const c10d::ReduceOp& op) {
  return op.op_ < kReduceOps.size() ? kReduceOps[op.op_] : journal::ReduceOp::none;
}

// The side whose parts all ranks know.
const Side& shared_side(Op op, const Step& step) {
  return op == Op::reduce_scatter || op == Op::gather || op == Op::all_to_all ? step.inputs : step.outputs;
}

bool is_even(const Side& side) {
  for (std::size_t part = 1; part < side.parts(); ++part) {
    if (side.bytes(part) != side.bytes(0)) {
      return false;
    }
  }
  return true;
}

std::uint64_t balance_of(const Step& step, journal::Rank rank) {
  c10::SmallVector<std::uint64_t, 8> sent;
  c10::SmallVector<std::uint64_t, 8> expected;
  for (std::size_t peer = 0; peer < std::min(step.inputs.parts(), step.outputs.parts()); ++peer) {
    sent.push_back(step.inputs.bytes(peer));
    expected.push_back(step.outputs.bytes(peer));
  }
  return journal::balance(rank, {sent.data(), sent.size()}, {expected.data(), expected.size()});
}

void check_parts(Op op, const char* what, const Side& side, std::size_t wanted) {
  TORCH_CHECK_VALUE(side.parts() == wanted, name_of(op), ": expected ", wanted, " ", what,
                    " tensors or splits for this group's size, got ", side.parts());
  if (!side.cuts.empty()) {
    TORCH_CHECK_VALUE(std::ranges::min(side.cuts) >= 0, name_of(op), ": an ", what,
                      " split size is negative");
    TORCH_CHECK_VALUE(c10::sum_integers(side.cuts) == side.tensors[0].numel(), name_of(op), ": the ", what,
                      " tensor of size ", side.tensors[0].sizes(), " does not split into ", wanted,
                      " parts with these numbers of elements: ", c10::IntArrayRef(side.cuts));
  }
}

void check_size(Op op, std::uint64_t input, std::uint64_t output) {
  TORCH_CHECK_VALUE(input == output, name_of(op), ": invalid tensor size: this rank's input has ", input,
                    " elements, but its place in the output has ", output);
}

void check_tensors(Op op, const Step& step) {
  const at::Tensor* first = nullptr;
  for (const Side* side : {&step.inputs, &step.outputs}) {
    for (const at::Tensor& tensor : side->tensors) {
      first = first == nullptr ? &tensor : first;
      TORCH_CHECK_VALUE(tensor.is_cpu(), name_of(op), ": the tensors are on different devices, cpu and ",
                        tensor.device());
      TORCH_CHECK_VALUE(tensor.scalar_type() == first->scalar_type(), name_of(op),
                        ": the tensors have different dtypes, ", first->scalar_type(), " and ",
                        tensor.scalar_type());
      if (side == &step.outputs && op != Op::send && op != Op::sparse_all_reduce && !tensor.is_contiguous()) {
        at::assert_no_internal_overlap(tensor);
      }
    }
  }
}

void check_shape(const Invocation& call, const Step& step, std::size_t rank, std::size_t size) {
  const Op op = call.op;
  const bool root = call.root == static_cast<journal::Rank>(rank);
  const bool many_inputs = op == Op::reduce_scatter || op == Op::all_to_all || (op == Op::scatter && root);
  const bool many_outputs = op == Op::all_gather || op == Op::all_to_all || (op == Op::gather && root);
  if (!many_inputs && !many_outputs) {
    return;
  }
  check_parts(op, "input", step.inputs, many_inputs ? size : 1);
  check_parts(op, "output", step.outputs, many_outputs ? size : 1);
  check_size(op, step.inputs.elements(many_inputs ? rank : 0),
             step.outputs.elements(many_outputs ? rank : 0));
  if (op == Op::gather || op == Op::scatter) {
    TORCH_CHECK_VALUE(is_even(step.inputs) && is_even(step.outputs), name_of(op),
                      ": invalid tensor size: the list's tensors differ in size");
  }
}

}  // namespace

DType dtype_of(at::ScalarType type) {
  switch (type) {
    // clang-format off
    case at::kBool: return DType::boolean;
    case at::kByte: return DType::uint8;
    case at::kChar: return DType::int8;
    case at::kUInt16: return DType::uint16;
    case at::kShort: return DType::int16;
    case at::kUInt32: return DType::uint32;
    case at::kInt: return DType::int32;
    case at::kUInt64: return DType::uint64;
    case at::kLong: return DType::int64;
    case at::kHalf: return DType::float16;
    case at::kBFloat16: return DType::bfloat16;
    case at::kFloat: return DType::float32;
    case at::kDouble: return DType::float64;
    case at::kComplexHalf: return DType::complex32;
    case at::kComplexFloat: return DType::complex64;
    case at::kComplexDouble: return DType::complex128;
    case at::kFloat8_e4m3fn: return DType::float8_e4m3fn;
    case at::kFloat8_e4m3fnuz: return DType::float8_e4m3fnuz;
    case at::kFloat8_e5m2: return DType::float8_e5m2;
    case at::kFloat8_e5m2fnuz: return DType::float8_e5m2fnuz;
    default: return DType::bytes;
      // clang-format on
  }
}

c10d::ReduceOp::RedOpType torch_op_of(journal::ReduceOp op) {
  return static_cast<c10d::ReduceOp::RedOpType>(std::ranges::find(kReduceOps, op) - kReduceOps.begin());
}

void validate(const Invocation& call, journal::Rank rank, int size) {
  const bool any_source = call.op == Op::recv && call.root == journal::kAnyRank;
  TORCH_CHECK_VALUE(any_source || (call.root >= 0 && call.root < size), name_of(call.op),
                    ": invalid root or peer rank ", call.root, " in a group of ", size);
  TORCH_CHECK_VALUE(call.tag >= 0, name_of(call.op), ": the tag must not be negative");
  TORCH_CHECK_VALUE(call.op != Op::sparse_all_reduce || call.reduce->op_ == c10d::ReduceOp::SUM,
                    "unsupported reduction operation: sparse all_reduce takes only ReduceOp.SUM");
  for (const Step& step : call.steps) {
    check_tensors(call.op, step);
    check_shape(call, step, rank, size);
  }
}

journal::Call describe(const Invocation& call, journal::Rank rank) {
  journal::Call described{.op = call.op, .root = call.root};
  described.reduce = call.reduce ? reduce_op_of(*call.reduce) : journal::ReduceOp::none;
  std::uint64_t bytes = 0;
  std::size_t tensors = 0;
  bool mixed = false;
  for (const Step& step : call.steps) {
    const Side& side = shared_side(call.op, step);
    // The list of an all_reduce holds the tensors that it coalesces; other lists have a part for each rank.
    const bool coalesces = call.op == Op::all_reduce || call.foreign;
    const bool uneven =
        !coalesces && (!is_even(side) || (call.op == Op::all_to_all && !is_even(step.outputs)));
    described.uneven |= uneven;
    for (std::size_t part = 0; part < side.parts() && (part == 0 || uneven || coalesces); ++part) {
      const DType dtype = dtype_of(side.tensor_of(part).scalar_type());
      mixed |= tensors++ > 0 && dtype != described.dtype;
      described.dtype = dtype;
      bytes += side.bytes(part);
      // Data that is reduced must agree in type too.
      const auto type = call.reduce ? static_cast<std::uint64_t>(dtype) : 0;
      described.parts = journal::digest(journal::digest(described.parts, type), side.bytes(part));
    }
  }
  described.dtype = mixed ? DType::bytes : described.dtype;
  described.count = bytes / size_of(described.dtype);
  if (described.point_to_point()) {
    described.parts =
        static_cast<std::uint32_t>(call.tag) | (call.device.is_cpu() ? 0 : journal::kDeviceMessage);
  } else if (call.op == Op::all_to_all) {
    described.parts = balance_of(call.steps[0], rank);
  } else if (call.op == Op::sparse_all_reduce) {
    const at::Tensor& tensor = call.steps[0].outputs.tensors[0];
    described.parts = tensor.sparse_dim();
    for (const std::int64_t extent : tensor.sizes()) {
      described.parts = journal::digest(described.parts, extent);
    }
  } else if (tensors <= 1) {
    described.parts = 0;
  }
  return described;
}

std::vector<at::Tensor> results_of(const Invocation& call) {
  std::vector<at::Tensor> results;
  for (const Step& step : call.steps) {
    results.insert(results.end(), step.outputs.tensors.begin(), step.outputs.tensors.end());
  }
  return results;
}

}  // namespace instep::guard
