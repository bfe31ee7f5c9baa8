#include "instep/guard/operators.hpp"

namespace instep::guard {
namespace {

using Arguments = Operator::Arguments;

int position_of(const c10::FunctionSchema& schema, std::initializer_list<const char*> names) {
  for (const char* name : names) {
    if (const auto index = schema.argumentIndexWithName(name)) {
      return *index;
    }
  }
  return -1;
}

Side one(const c10::IValue& tensor) { return {.tensors = {tensor.toTensor()}}; }

Side many(const c10::IValue& list) {
  Side side;
  for (const c10::IValue& tensor : list.toListRef()) {
    side.tensors.push_back(tensor.toTensor());
  }
  return side;
}

// One tensor with a part for each rank, each the size of `part`.
Side cut_like(const c10::IValue& tensor, const c10::IValue& part, int size) {
  Side side = one(tensor);
  side.cuts.assign(size, part.toTensor().numel());
  return side;
}

// Splits count rows; with none, the rows are shared evenly.
Side cut_by_rows(const c10::IValue& whole, const c10::IValue& splits, int size) {
  Side side = one(whole);
  const at::Tensor& tensor = whole.toTensor();
  const std::int64_t rows = tensor.dim() == 0 ? 1 : tensor.size(0);
  const std::int64_t row = tensor.dim() == 0 ? 1 : c10::multiply_integers(tensor.sizes().slice(1));
  for (const c10::IValue& split : splits.toListRef()) {
    side.cuts.push_back(split.toInt() * row);
  }
  if (side.cuts.empty()) {
    side.cuts.assign(size, rows / size * row);
  }
  return side;
}

// Lists of lists, and lists of one tensor, date from when a rank had several devices.
Side only_list(Invocation& call, const c10::IValue& lists) {
  call.foreign |= lists.toListRef().size() > 1;
  return lists.toListRef().empty() ? Side{} : many(lists.toListRef()[0]);
}

Side only_tensor(Invocation& call, const c10::IValue& list) {
  call.foreign |= list.toListRef().size() != 1;
  return many(list);
}

void no_data(Invocation& call, const Operator& /*self*/, Arguments a, int /*size*/) {
  call.device = a[0].toTensor().device();
  call.steps.emplace_back();
}

void in_place(Invocation& call, const Operator& /*self*/, Arguments a, int /*size*/) {
  call.steps.emplace_back().outputs = only_tensor(call, a[0]);
}

void in_place_coalesced(Invocation& call, const Operator& /*self*/, Arguments a, int /*size*/) {
  call.steps.push_back({.outputs = many(a[0])});
  call.foreign = call.steps[0].outputs.tensors.empty();
}

void to_list(Invocation& call, const Operator& /*self*/, Arguments a, int /*size*/) {
  call.steps.push_back({only_tensor(call, a[1]), only_list(call, a[0])});
}

void from_list(Invocation& call, const Operator& /*self*/, Arguments a, int /*size*/) {
  call.steps.push_back({only_list(call, a[1]), only_tensor(call, a[0])});
}

void to_flat(Invocation& call, const Operator& /*self*/, Arguments a, int size) {
  call.steps.push_back({one(a[1]), cut_like(a[0], a[1], size)});
}

void from_flat(Invocation& call, const Operator& /*self*/, Arguments a, int size) {
  call.steps.push_back({cut_like(a[1], a[0], size), one(a[0])});
}

template <auto ReadOne>
void each_pair(Invocation& call, const Operator& self, Arguments a, int size) {
  const auto outputs = a[0].toListRef();
  const auto inputs = a[1].toListRef();
  call.foreign = outputs.size() != inputs.size() || inputs.empty();
  for (std::size_t index = 0; index < std::min(outputs.size(), inputs.size()); ++index) {
    ReadOne(call, self, {outputs[index], inputs[index]}, size);
  }
}

// The outputs are a list for each rank, of a tensor for each input.
void to_lists_coalesced(Invocation& call, const Operator& /*self*/, Arguments a, int /*size*/) {
  const auto inputs = a[1].toListRef();
  call.foreign = inputs.empty();
  for (const c10::IValue& input : inputs) {
    call.steps.push_back({.inputs = one(input)});
  }
  for (const c10::IValue& of_rank : a[0].toListRef()) {
    const auto outputs = of_rank.toListRef();
    call.foreign |= outputs.size() != inputs.size();
    for (std::size_t index = 0; index < std::min(outputs.size(), inputs.size()); ++index) {
      call.steps[index].outputs.tensors.push_back(outputs[index].toTensor());
    }
  }
}

void between_lists(Invocation& call, const Operator& /*self*/, Arguments a, int /*size*/) {
  call.steps.push_back({many(a[1]), many(a[0])});
}

void between_flats(Invocation& call, const Operator& self, Arguments a, int size) {
  call.steps.push_back(
      {cut_by_rows(a[1], a[self.output_splits + 1], size), cut_by_rows(a[0], a[self.output_splits], size)});
}

void classify_tensors(Invocation& call) {
  for (const Step& step : call.steps) {
    for (const Side* side : {&step.inputs, &step.outputs}) {
      for (const at::Tensor& tensor : side->tensors) {
        call.device = call.device.is_cpu() ? tensor.device() : call.device;
        if (tensor.is_sparse() && call.op == journal::Op::all_reduce && side->tensors.size() == 1) {
          call.op = journal::Op::sparse_all_reduce;
        } else {
          call.foreign |= tensor.layout() != at::kStrided || tensor.is_quantized() || tensor.is_nested();
        }
      }
    }
  }
}

}  // namespace

std::span<const Operator::Form> Operator::forms() {
  using journal::Op;
  static constexpr auto kForms = std::to_array<Form>({
      {"barrier", Op::barrier, no_data},
      {"monitored_barrier_", Op::monitored_barrier, no_data},
      {"broadcast_", Op::broadcast, in_place},
      {"allreduce_", Op::all_reduce, in_place},
      {"allreduce_coalesced_", Op::all_reduce, in_place_coalesced},
      {"reduce_", Op::reduce, in_place},
      {"allgather_", Op::all_gather, to_list},
      {"_allgather_base_", Op::all_gather, to_flat},
      {"allgather_coalesced_", Op::all_gather, to_lists_coalesced},
      {"allgather_into_tensor_coalesced_", Op::all_gather, each_pair<to_flat>},
      {"gather_", Op::gather, to_list},
      {"gather_into_tensor_", Op::gather, to_flat},
      {"scatter_", Op::scatter, from_list},
      {"reduce_scatter_", Op::reduce_scatter, from_list},
      {"_reduce_scatter_base_", Op::reduce_scatter, from_flat},
      {"reduce_scatter_tensor_coalesced_", Op::reduce_scatter, each_pair<from_flat>},
      {"alltoall_", Op::all_to_all, between_lists},
      {"alltoall_base_", Op::all_to_all, between_flats},
      {"send", Op::send, in_place},
      {"recv_", Op::recv, in_place},
      {"recv_any_source_", Op::recv, in_place},
  });
  return kForms;
}

Operator::Operator(const Form& form, const c10::FunctionSchema& schema)
    : argument_count(schema.arguments().size()),
      return_count(schema.returns().size()),
      output_splits(position_of(schema, {"output_split_sizes"})),
      form_(form),
      group_(position_of(schema, {"process_group"})),
      reduce_(position_of(schema, {"reduce_op"})),
      root_(position_of(schema, {"root_rank", "dst", "src"})),
      tag_(position_of(schema, {"tag"})),
      async_(position_of(schema, {"async_op"})),
      timeout_(position_of(schema, {"timeout"})),
      wait_all_(position_of(schema, {"wait_all_ranks"})) {
  TORCH_CHECK(group_ >= 0 && return_count <= 2, "instep does not know this torch's form of ", schema);
}

c10::intrusive_ptr<c10d::ProcessGroup> Operator::group(Arguments arguments) const {
  return arguments[group_].toCustomClass<c10d::ProcessGroup>();
}

Invocation Operator::read(Arguments arguments, int size) const {
  Invocation call{.op = form_.op};
  if (root_ >= 0 || form_.op == journal::Op::recv) {
    call.root = root_ >= 0 ? static_cast<journal::Rank>(arguments[root_].toInt()) : journal::kAnyRank;
  }
  if (reduce_ >= 0) {
    call.reduce = arguments[reduce_].toCustomClass<c10d::ReduceOp>();
  }
  if (timeout_ >= 0 && arguments[timeout_].toInt() >= 0) {
    call.timeout = std::chrono::milliseconds(arguments[timeout_].toInt());
  }
  call.tag = tag_ >= 0 ? arguments[tag_].toInt() : 0;
  call.async = return_count > 0 && (async_ < 0 || arguments[async_].toBool());
  call.name_all_missing = wait_all_ < 0 || arguments[wait_all_].toBool();
  form_.read_tensors(call, *this, arguments, size);
  classify_tensors(call);
  return call;
}

}  // namespace instep::guard
