#include "instep/guard/drain.hpp"

#include <ATen/ATen.h>

#include <cstring>

#include "instep/rank/team.hpp"

namespace instep::guard {
namespace {

struct PartShape {
  at::ScalarType type = at::kByte;
  std::int64_t elements = 0;
};

struct SideShape {
  std::vector<PartShape> parts;
  bool flat = false;  // one tensor holds all parts

  [[nodiscard]] std::vector<std::int64_t> sizes() const {
    std::vector<std::int64_t> all;
    std::ranges::transform(parts, std::back_inserter(all), &PartShape::elements);
    return all;
  }
  [[nodiscard]] bool even() const {
    return std::ranges::all_of(parts, [&](PartShape part) { return part.elements == parts[0].elements; });
  }
};

struct StepShape {
  SideShape inputs;
  SideShape outputs;
};

// A call without its data. It is read from the words that `describe_for_drain` wrote, in the same order.
struct CallShape {
  explicit CallShape(std::string_view description) : rest_(description) {
    form = &Operator::forms()[next()];
    root = next();
    tag = next();
    reduce = next();
    device = static_cast<c10::DeviceType>(next());
    sparse_dimensions = next();
    sparse_sizes.resize(next());
    std::ranges::generate(sparse_sizes, [&] { return next(); });
    steps.resize(next());
    for (StepShape& step : steps) {
      for (SideShape* side : {&step.inputs, &step.outputs}) {
        side->flat = next() != 0;
        side->parts.resize(next());
        std::ranges::generate(side->parts, [&] {
          return PartShape{static_cast<at::ScalarType>(next()), next()};
        });
      }
    }
  }

  const Operator::Form* form;
  std::int64_t root, tag, reduce;
  c10::DeviceType device;
  std::int64_t sparse_dimensions;
  std::vector<std::int64_t> sparse_sizes;
  std::vector<StepShape> steps;

 private:
  std::int64_t next() {
    std::int64_t word = 0;
    TORCH_INTERNAL_ASSERT(rest_.size() >= sizeof(word));
    std::memcpy(&word, rest_.data(), sizeof(word));
    rest_.remove_prefix(sizeof(word));
    return word;
  }

  std::string_view rest_;
};

// Ranks that both drain exchange nothing, unless the call is even, which some backends insist on.
StepShape mirror_all_to_all(const StepShape& model, const step::Drain& drain, journal::Rank place) {
  std::vector<std::optional<StepShape>> peers;
  bool even = true;
  for (const std::string_view description : drain.descriptions) {
    const auto& peer = peers.emplace_back(
        description.empty() ? std::nullopt : std::optional(CallShape(description).steps[0]));
    even &= !peer ||
            (peer->inputs.even() && peer->outputs.even() && peer->inputs.sizes() == model.outputs.sizes());
  }
  StepShape own = model;
  for (std::size_t peer = 0; peer < peers.size() && !even; ++peer) {
    own.inputs.parts.at(peer).elements = peers[peer] ? peers[peer]->outputs.parts.at(place).elements : 0;
    own.outputs.parts.at(peer).elements = peers[peer] ? peers[peer]->inputs.parts.at(place).elements : 0;
  }
  return own;
}

// Turns a peer's side of a collective into this rank's.
void mirror_collective(CallShape& call, const rank::Group& group, const step::Drain& drain) {
  const std::size_t parts_at_root = call.root == group.rank ? group.size() : 0;
  for (StepShape& step : call.steps) {
    switch (call.form->op) {
      case journal::Op::all_gather:
        step.inputs.parts = {step.outputs.parts.at(group.rank)};
        break;
      case journal::Op::reduce_scatter:
        step.outputs.parts = {step.inputs.parts.at(group.rank)};
        break;
      case journal::Op::gather:
        step.outputs.parts.assign(parts_at_root, step.inputs.parts.at(0));
        break;
      case journal::Op::scatter:
        step.inputs.parts.assign(parts_at_root, step.outputs.parts.at(0));
        break;
      case journal::Op::all_to_all:
        step = mirror_all_to_all(step, drain, group.rank);
        break;
      default:
        break;
    }
  }
}

void mirror_message(CallShape& call, const rank::Group& group, const step::Channel& channel) {
  // Other backends pair a message by how it was batched, which the guard does not see.
  if (!group.on_gloo || call.device != c10::kCPU) {
    throw rank::Refusal(
        "the step failed and cannot be skipped, since only Gloo's sends and receives can be drained");
  }
  const bool peer_sends = call.form->op == journal::Op::send;
  const std::string_view name = peer_sends ? "recv_" : "send";
  call.form = &*std::ranges::find(Operator::forms(), name, &Operator::Form::name);
  call.root = std::ranges::find(group.members, peer_sends ? channel.sender : channel.receiver) -
              group.members.begin();
}

class ZeroArguments {
 public:
  ZeroArguments(const CallShape& call, c10::Device device, c10::intrusive_ptr<c10d::ProcessGroup> group)
      : call_(call), device_(device), group_(std::move(group)) {}

  // The outputs come first, and then the inputs if the operator has any.
  [[nodiscard]] c10::IValue value_of(const c10::Argument& argument, std::size_t position) const {
    const std::string& name = argument.name();
    if (name == "process_group") {
      return group_;
    }
    if (position < 2) {
      return tensors_for(*argument.type(), position == 0 ? &StepShape::outputs : &StepShape::inputs);
    }
    if (name == "reduce_op") {
      return reduce_op_numbered(call_.reduce);
    }
    if (name == "root_rank" || name == "dst" || name == "src" || name == "tag") {
      return name == "tag" ? call_.tag : call_.root;
    }
    if (name.ends_with("_split_sizes")) {
      const StepShape& step = call_.steps[0];
      const SideShape& side = name.starts_with("output") ? step.outputs : step.inputs;
      return step.inputs.even() && step.outputs.even() ? std::vector<std::int64_t>{} : side.sizes();
    }
    return name == "timeout" ? c10::IValue(-1)
                             : argument.default_value().value_or(nothing_of(*argument.type()));
  }

 private:
  static c10::IValue nothing_of(const c10::Type& type) {
    switch (type.kind()) {
      case c10::TypeKind::IntType:
        return 0;
      case c10::TypeKind::BoolType:
        return false;
      case c10::TypeKind::ListType:
        return std::vector<std::int64_t>{};
      default:
        return {};
    }
  }

  [[nodiscard]] at::Tensor zeros(PartShape part) const {
    const auto options = at::dtype(part.type).device(device_);
    if (call_.sparse_dimensions < 0) {
      return at::zeros({part.elements}, options);
    }
    const auto dense_dimensions = std::ssize(call_.sparse_sizes) - call_.sparse_dimensions;
    return at::_sparse_coo_tensor_with_dims(call_.sparse_dimensions, dense_dimensions, call_.sparse_sizes,
                                            options.layout(at::kSparse));
  }

  [[nodiscard]] at::Tensor whole(const SideShape& side) const {
    const StepShape& step = call_.steps[0];
    const std::vector<PartShape>& typed = side.parts.empty() ? step.inputs.parts : side.parts;
    return zeros(typed.empty() ? PartShape{at::kByte, 1}
                               : PartShape{typed[0].type, c10::sum_integers(side.sizes())});
  }

  [[nodiscard]] c10::IValue tensors_for(const c10::Type& type, SideShape StepShape::*which) const {
    if (type.kind() == c10::TypeKind::TensorType) {
      return whole(call_.steps[0].*which);
    }
    const bool nested = type.containedType(0)->kind() == c10::TypeKind::ListType;
    const bool list_for_each_rank = nested && call_.form->name == std::string_view("allgather_coalesced_");
    std::vector<std::vector<at::Tensor>> lists;
    for (const StepShape& step : call_.steps) {
      const SideShape& side = step.*which;
      for (std::size_t part = 0; part < (side.flat ? 1 : side.parts.size()); ++part) {
        const std::size_t list = list_for_each_rank ? part : 0;
        lists.resize(std::max(lists.size(), list + 1));
        lists[list].push_back(side.flat ? whole(side) : zeros(side.parts[part]));
      }
    }
    return nested ? c10::IValue(lists) : c10::IValue(lists.at(0));
  }

  const CallShape& call_;
  c10::Device device_;
  c10::intrusive_ptr<c10d::ProcessGroup> group_;
};

}  // namespace

std::string describe_for_drain(const Operator& known, const Invocation& call) {
  c10::SmallVector<std::int64_t, 32> words{known.form_number(), call.root, call.tag,
                                           call.reduce ? call.reduce->op_ : 0,
                                           static_cast<std::int64_t>(call.device.type())};
  if (call.op == journal::Op::sparse_all_reduce) {
    const at::Tensor& sparse = call.steps[0].outputs.tensors[0];
    words.append({sparse.sparse_dim(), sparse.dim()});
    words.append(sparse.sizes().begin(), sparse.sizes().end());
  } else {
    words.append({-1, 0});
  }
  words.push_back(std::ssize(call.steps));
  for (const Step& step : call.steps) {
    for (const Side* side : {&step.inputs, &step.outputs}) {
      words.append({side->cuts.empty() ? 0 : 1, static_cast<std::int64_t>(side->parts())});
      for (std::size_t part = 0; part < side->parts(); ++part) {
        words.append({static_cast<std::int64_t>(side->tensor_of(part).scalar_type()),
                      static_cast<std::int64_t>(side->elements(part))});
      }
    }
  }
  return {reinterpret_cast<const char*>(words.data()), words.size_in_bytes()};
}

Drained start_drain(const rank::Group& group, const c10::intrusive_ptr<c10d::ProcessGroup>& process_group,
                    const step::Drain& drain, c10::DeviceIndex own_device) {
  CallShape call(*std::ranges::find(drain.descriptions, false, &std::string_view::empty));
  if (drain.channel.kind == step::Channel::Kind::message) {
    mirror_message(call, group, drain.channel);
  } else {
    mirror_collective(call, group, drain);
  }
  const c10::Device device = call.device == c10::kCPU ? c10::kCPU : c10::Device(call.device, own_device);
  const auto handle =
      c10::Dispatcher::singleton().findSchemaOrThrow((std::string("c10d::") + call.form->name).c_str(), "");
  const ZeroArguments arguments(call, device, process_group);
  c10::Stack stack;
  for (const c10::Argument& argument : handle.schema().arguments()) {
    stack.push_back(arguments.value_of(argument, stack.size()));
  }
  handle.callBoxed(stack);
  return {work_on(stack, handle.schema().returns().size()), device};
}

}  // namespace instep::guard
