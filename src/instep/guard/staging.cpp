#include "instep/guard/staging.hpp"

#include "instep/guard/sparse.hpp"

namespace instep::guard {
namespace {

bool is_plain(const at::Tensor& tensor, at::ScalarType type) {
  return tensor.scalar_type() == type && tensor.is_contiguous() && !tensor.is_conj() && !tensor.is_neg();
}

bool premultiplies(const Invocation& call) {
  return call.reduce && call.reduce->op_ == c10d::ReduceOp::PREMUL_SUM;
}

// The type in which the data travels.
at::ScalarType travelling_type(const Invocation& call, at::ScalarType type) {
  return call.reduce && c10::isFloat8Type(type) ? at::kFloat : type;
}

void fill(const Invocation& call, const at::Tensor& copy, const at::Tensor& tensor) {
  copy.copy_(tensor);
  if (premultiplies(call)) {
    copy.copy_(times_premul_factor(copy, *call.reduce));
  }
}

template <typename Spans, typename Dense>
void add_parts(Spans& spans, const Side& side, Dense dense) {
  for (const at::Tensor& tensor : side.tensors) {
    const at::Tensor plain = dense(tensor);
    collective::Output rest = bytes_of(plain);
    if (side.cuts.empty()) {
      spans.push_back(rest);
    }
    for (const std::int64_t elements : side.cuts) {
      spans.push_back(rest.first(elements * plain.element_size()));
      rest = rest.subspan(spans.back().size());
    }
  }
}

// A rank's own part may be in place, as in FSDP. Any other overlap would be overwritten before it is read.
bool inputs_at_risk(const StagedStep& step, std::size_t rank) {
  for (std::size_t from = 0; from < step.inputs.size(); ++from) {
    for (std::size_t to = 0; to < step.outputs.size(); ++to) {
      const collective::Input in = step.inputs[from];
      const collective::Output out = step.outputs[to];
      const bool own = (step.inputs.size() == 1 || from == rank) && (step.outputs.size() == 1 || to == rank);
      if (in.data() < out.data() + out.size() && out.data() < in.data() + in.size() &&
          !(own && in.data() == out.data())) {
        return true;
      }
    }
  }
  return false;
}

template <typename Integer>
void divide(collective::Output bytes, int divisor) {
  for (Integer& value : std::span(reinterpret_cast<Integer*>(bytes.data()), bytes.size() / sizeof(Integer))) {
    value /= static_cast<Integer>(divisor);
  }
}

void choose_reduction(StagedStep& staged, at::ScalarType type, journal::ReduceOp reduce) {
  using journal::ReduceOp;
  staged.reduce = reduce == ReduceOp::premul_sum ? ReduceOp::sum : reduce;
  const bool linear = staged.reduce == ReduceOp::sum || staged.reduce == ReduceOp::avg;
  staged.type = c10::isComplexType(type) && linear ? c10::toRealValueType(type) : type;
  TORCH_CHECK(collective::find_kernel(dtype_of(staged.type), staged.reduce) != nullptr,
              "Cannot use ReduceOp.", name_of(reduce), " with ",
              c10::isFloatingType(type) ? "non-integral " : "", "dtype ", type);
}

}  // namespace

Staging::Staging(const Invocation& call, journal::ReduceOp reduce, journal::Rank rank) {
  for (const Step& step : call.steps) {
    StagedStep& staged = steps.emplace_back();
    if (call.op == journal::Op::sparse_all_reduce) {
      staged.inputs.push_back(bytes_of(copies_.emplace_back(pack_sparse(step.outputs.tensors[0]))));
      continue;
    }
    if (call.reduce) {
      choose_reduction(staged, travelling_type(call, step.outputs.tensors[0].scalar_type()), reduce);
    }
    stage(call, step, staged, rank);
  }
}

void Staging::stage(const Invocation& call, const Step& step, StagedStep& staged, journal::Rank rank) {
  const auto type = [&](const at::Tensor& tensor) { return travelling_type(call, tensor.scalar_type()); };
  if (call.op == journal::Op::all_reduce && step.outputs.tensors.size() > 1) {
    pack(call, step.outputs, staged);
    return;
  }
  add_parts(staged.outputs, step.outputs,
            [&](const at::Tensor& tensor) { return dense_output(call, tensor, type(tensor), rank); });
  add_parts(staged.inputs, step.inputs,
            [&](const at::Tensor& tensor) { return dense_input(call, tensor, type(tensor), false); });
  if (inputs_at_risk(staged, rank)) {
    staged.inputs.clear();
    add_parts(staged.inputs, step.inputs,
              [&](const at::Tensor& tensor) { return dense_input(call, tensor, type(tensor), true); });
  }
}

at::Tensor Staging::dense_input(const Invocation& call, const at::Tensor& tensor, at::ScalarType type,
                                bool force_copy) {
  if (is_plain(tensor, type) && !premultiplies(call) && !force_copy) {
    return tensor;
  }
  const PlainTensors plain;
  fill(call, copies_.emplace_back(at::empty(tensor.sizes(), at::dtype(type))), tensor);
  return copies_.back();
}

at::Tensor Staging::dense_output(const Invocation& call, const at::Tensor& tensor, at::ScalarType type,
                                 journal::Rank rank) {
  using journal::Op;
  const bool root = call.root == rank;
  const bool only_read =
      call.op == Op::send || (call.op == Op::broadcast && root) || (call.op == Op::reduce && !root);
  // A message may be shorter than its buffer, whose rest must stay as it is.
  const bool read = only_read || call.op == Op::all_reduce || call.op == Op::reduce || call.op == Op::recv;
  if (is_plain(tensor, type) && !(read && premultiplies(call))) {
    return tensor;
  }
  const PlainTensors plain;
  at::Tensor copy = read ? dense_input(call, tensor, type, true)
                         : copies_.emplace_back(at::empty(tensor.sizes(), at::dtype(type)));
  if (!only_read) {
    before_finish([tensor, copy] { tensor.copy_(copy); });
  }
  return copy;
}

// Many small tensors go faster as one.
void Staging::pack(const Invocation& call, const Side& side, StagedStep& staged) {
  const PlainTensors plain;
  std::int64_t elements = 0;
  for (const at::Tensor& tensor : side.tensors) {
    elements += tensor.numel();
  }
  const at::Tensor flat = copies_.emplace_back(
      at::empty({elements}, at::dtype(travelling_type(call, side.tensors[0].scalar_type()))));
  elements = 0;
  for (const at::Tensor& tensor : side.tensors) {
    const at::Tensor place = flat.narrow(0, elements, tensor.numel()).view(tensor.sizes());
    fill(call, place, tensor);
    before_finish([tensor, place] { tensor.copy_(place); });
    elements += tensor.numel();
  }
  staged.outputs.push_back(bytes_of(flat));
}

collective::Output Staging::scratch(std::size_t bytes) {
  const PlainTensors plain;
  return bytes_of(copies_.emplace_back(at::empty({static_cast<std::int64_t>(bytes)}, at::dtype(at::kByte))));
}

void Staging::divide_before_finish(collective::Output sum, at::ScalarType type, int ranks) {
  before_finish([sum, type, ranks] {
    if (c10::isFloatingType(type)) {
      tensor_over(sum, type).div_(ranks);
    } else if (type == at::kUInt64) {
      divide<std::uint64_t>(sum, ranks);
    } else {
      // torch divides in the tensor's own type, which `ranks` may not fit, and has no unsigned division.
      const at::Tensor integers = tensor_over(sum, type);
      const at::Tensor wide = integers.to(at::kLong);
      divide<std::int64_t>(bytes_of(wide), ranks);
      integers.copy_(wide);
    }
  });
}

void Staging::finish() {
  if (!actions_.empty()) {
    const PlainTensors plain;
    std::for_each(actions_.rbegin(), actions_.rend(), [](const auto& action) { action(); });
  }
}

}  // namespace instep::guard
