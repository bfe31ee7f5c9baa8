#include "instep/guard/gloo_route.hpp"

#include <numeric>

#include "instep/guard/errors.hpp"
#include "instep/rank/member.hpp"

namespace instep::guard {
namespace {

// Finishes when its Gloo calls have, and the results are in the user's tensors.
class GlooWork final : public c10d::Work {
 public:
  GlooWork(Invocation call, std::shared_ptr<Staging> staging)
      : call_(std::move(call)), staging_(std::move(staging)) {}

  void follow_collectives(const std::vector<FuturePtr>& parts) {
    remaining_ = parts.size();
    for (const FuturePtr& part : parts) {
      // The callback's reference may be the last to the user's tensors, so it goes inside `unless_exiting`.
      GlooWork* self = c10::intrusive_ptr<GlooWork>::reclaim_copy(this).release();
      part->addCallback([self](c10::ivalue::Future& done) {
        rank::Member::unless_exiting(
            [&] { c10::intrusive_ptr<GlooWork>::reclaim(self)->part_done(done.exception_ptr()); });
      });
    }
  }

  // Gloo's sends and receives have no future, and finish only in `wait`.
  void follow_message(WorkPtr message) { message_ = std::move(message); }

  bool wait(std::chrono::milliseconds limit) override {
    if (message_) {
      std::call_once(waited_, [&] {
        try {
          message_->wait(limit);
        } catch (...) {
          error_ = std::current_exception();
        }
        complete();
      });
    }
    return Work::wait(limit);
  }
  [[nodiscard]] int sourceRank() const override {
    return message_ ? message_->sourceRank() : Work::sourceRank();
  }
  std::vector<at::Tensor> result() override { return results_of(call_); }
  FuturePtr getFuture() override { return message_ ? message_->getFuture() : future_; }
  FuturePtr getFutureResult() override { return outcome_of(*future_); }
  void abort() override { message_ ? message_->abort() : Work::abort(); }

 private:
  void part_done(const std::exception_ptr& error) {
    std::unique_lock lock(mutex_);
    error_ = error_ ? error_ : error;
    if (--remaining_ == 0) {
      lock.unlock();
      complete();
    }
  }

  void complete() {
    try {
      if (!error_) {
        staging_->finish();
      }
    } catch (...) {
      error_ = std::current_exception();
    }
    error_ ? future_->setError(error_) : future_->markCompleted(results_of(call_));
    finish(error_);
  }

  Invocation call_;
  std::shared_ptr<Staging> staging_;
  WorkPtr message_;
  std::once_flag waited_;
  std::size_t remaining_ = 0;
  std::exception_ptr error_;
  FuturePtr future_ = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors());
};

template <typename Spans>
std::vector<at::Tensor> tensors_over(const Spans& spans) {
  std::vector<at::Tensor> tensors;
  std::ranges::transform(spans, std::back_inserter(tensors),
                         [](collective::Input bytes) { return tensor_over(bytes); });
  return tensors;
}

template <typename Spans>
std::vector<std::int64_t> sizes_of(const Spans& spans) {
  std::vector<std::int64_t> sizes;
  std::ranges::transform(spans, std::back_inserter(sizes),
                         [](collective::Input bytes) { return std::ssize(bytes); });
  return sizes;
}

template <typename Spans>
bool adjacent(const Spans& spans) {
  return std::ranges::adjacent_find(spans, [](auto a, auto b) { return a.data() + a.size() != b.data(); }) ==
         spans.end();
}

class GlooCalls {
 public:
  GlooCalls(c10d::Backend& gloo, const Invocation& call, Staging& staging)
      : gloo_(gloo), call_(call), staging_(staging) {}

  WorkPtr start(const StagedStep& step, bool uneven) {
    using journal::Op;
    std::vector<at::Tensor> inputs = tensors_over(step.inputs);
    std::vector<at::Tensor> outputs = tensors_over(step.outputs);
    const auto nested = [](const std::vector<at::Tensor>& list) {
      return std::vector<std::vector<at::Tensor>>(list.empty() ? 0 : 1, list);
    };
    auto input_lists = nested(inputs);
    auto output_lists = nested(outputs);
    const auto tag = static_cast<int>(call_.tag);
    switch (call_.op) {
      case Op::broadcast:
        return gloo_.broadcast(outputs, rooted<c10d::BroadcastOptions>());
      case Op::all_reduce:
      case Op::reduce:
        return reduce(step, step.outputs[0]);
      case Op::all_gather:
        return uneven ? exchange(std::vector(step.outputs.size(), step.inputs[0]), step)
                      : gloo_.allgather(output_lists, inputs, options<c10d::AllgatherOptions>());
      case Op::gather:
        return gloo_.gather(output_lists, inputs, rooted<c10d::GatherOptions>());
      case Op::scatter:
        return gloo_.scatter(outputs, input_lists, rooted<c10d::ScatterOptions>());
      case Op::reduce_scatter:
        return reduce_scatter(step);
      case Op::all_to_all:
        return exchange({step.inputs.begin(), step.inputs.end()}, step);
      case Op::send:
        return gloo_.send(outputs, call_.root, tag);
      case Op::recv:
        // Gloo refuses an empty buffer for a recv from any rank, but takes one that is too large.
        if (step.outputs[0].empty()) {
          outputs = {tensor_over(staging_.scratch(1))};
        }
        return call_.root == journal::kAnyRank ? gloo_.recvAnysource(outputs, tag)
                                               : gloo_.recv(outputs, call_.root, tag);
      default:
        return gloo_.barrier(options<c10d::BarrierOptions>());
    }
  }

 private:
  template <typename Options>
  [[nodiscard]] Options options() const {
    Options made;
    made.timeout = call_.timeout.value_or(c10d::kUnsetTimeout);
    return made;
  }

  template <typename Options>
  [[nodiscard]] Options rooted() const {
    auto made = options<Options>();
    made.rootRank = call_.root;
    return made;
  }

  collective::Output concatenate(std::span<const collective::Input> parts) {
    const collective::Output flat = staging_.scratch(c10::sum_integers(sizes_of(parts)));
    std::byte* next = flat.data();
    for (const collective::Input part : parts) {
      next = std::ranges::copy(part, next).out;
    }
    return flat;
  }

  WorkPtr exchange(const std::vector<collective::Input>& inputs, const StagedStep& step) {
    std::vector<std::int64_t> sent = sizes_of(inputs);
    std::vector<std::int64_t> expected = sizes_of(step.outputs);
    at::Tensor in =
        tensor_over(adjacent(inputs) ? collective::Input(inputs[0].data(), c10::sum_integers(sent))
                                     : concatenate(inputs));
    collective::Output flat(step.outputs[0].data(), c10::sum_integers(expected));
    if (!adjacent(step.outputs)) {
      flat = staging_.scratch(flat.size());
      staging_.before_finish([flat, &step] {
        const std::byte* next = flat.data();
        for (const collective::Output part : step.outputs) {
          collective::copy_bytes(part.data(), std::exchange(next, next + part.size()), part.size());
        }
      });
    }
    at::Tensor out = tensor_over(flat);
    auto all = options<c10d::AllToAllOptions>();
    return all_to_all_single(gloo_, out, in, expected, sent, all);
  }

  WorkPtr reduce_scatter(const StagedStep& step) {
    const collective::Output flat = concatenate({step.inputs.data(), step.inputs.size()});
    const std::vector<std::int64_t> sizes = sizes_of(step.inputs);
    const std::byte* own =
        flat.data() + std::accumulate(sizes.begin(), sizes.begin() + gloo_.getRank(), std::int64_t{0});
    staging_.before_finish(
        [own, out = step.outputs[0]] { collective::copy_bytes(out.data(), own, out.size()); });
    return reduce(step, flat);
  }

  WorkPtr reduce(const StagedStep& step, collective::Output data) {
    const bool average = step.reduce == journal::ReduceOp::avg;
    const bool root_only = call_.op == journal::Op::reduce;
    if (!gloo_type_of(dtype_of(step.type)) || (average && !c10::isFloatingType(step.type))) {
      return gather_and_reduce(step, data, !root_only || call_.root == gloo_.getRank());
    }
    std::vector<at::Tensor> tensors{tensor_over(data, step.type)};
    const auto with_op = [&](auto made) {
      made.reduceOp = average ? c10d::ReduceOp::SUM : torch_op_of(step.reduce);
      return made;
    };
    if (average && (!root_only || call_.root == gloo_.getRank())) {
      staging_.divide_before_finish(data, step.type, gloo_.getSize());
    }
    return root_only ? gloo_.reduce(tensors, with_op(rooted<c10d::ReduceOptions>()))
                     : gloo_.allreduce(tensors, with_op(options<c10d::AllreduceOptions>()));
  }

  // For the dtypes that Gloo cannot reduce.
  WorkPtr gather_and_reduce(const StagedStep& step, collective::Output data, bool wanted) {
    std::vector<collective::Output> parts(gloo_.getSize());
    std::ranges::generate(parts, [&] { return staging_.scratch(data.size()); });
    if (wanted && !data.empty()) {
      staging_.before_finish([parts, data, reducer = step.reducer()] {
        std::vector<const std::byte*> sources(parts.size());
        std::ranges::transform(parts, sources.begin(), &collective::Output::data);
        reducer.kernel(sources, data.data(), nullptr, data.size() / reducer.element_bytes);
      });
    }
    std::vector<std::vector<at::Tensor>> outputs{tensors_over(parts)};
    std::vector<at::Tensor> inputs{tensor_over(data)};
    return gloo_.allgather(outputs, inputs, options<c10d::AllgatherOptions>());
  }

  c10d::Backend& gloo_;
  const Invocation& call_;
  Staging& staging_;
};

}  // namespace

std::optional<at::ScalarType> gloo_type_of(journal::DType dtype) {
  for (const at::ScalarType type :
       {at::kFloat, at::kDouble, at::kHalf, at::kBFloat16, at::kByte, at::kChar, at::kInt, at::kLong}) {
    if (dtype_of(type) == dtype) {
      return type;
    }
  }
  return std::nullopt;
}

WorkPtr run_on_gloo(c10d::Backend& gloo, const Invocation& call, const journal::Call& described,
                    std::shared_ptr<Staging> staging, FuturePtr earlier) {
  const PlainTensors plain;
  std::vector<WorkPtr> parts;
  GlooCalls calls(gloo, call, *staging);
  for (const StagedStep& step : staging->steps) {
    parts.push_back(calls.start(step, described.uneven));
  }
  const auto work = c10::make_intrusive<GlooWork>(call, std::move(staging));
  if (described.point_to_point()) {
    work->follow_message(parts[0]);
    return work;
  }
  std::vector<FuturePtr> futures;
  std::ranges::transform(parts, std::back_inserter(futures),
                         [](const WorkPtr& part) { return part->getFuture(); });
  if (earlier) {
    futures.push_back(std::move(earlier));
  }
  work->follow_collectives(futures);
  return work;
}

// Gloo has no abort, but after a timeout it closes all of the group's connections.
void interrupt_gloo(c10d::Backend& gloo) {
  constexpr int kUnusedTag = std::numeric_limits<int>::max();
  for (int peer = 0; peer < gloo.getSize(); ++peer) {
    try {
      std::vector<at::Tensor> nothing{at::empty({1})};
      if (peer != gloo.getRank()) {
        gloo.recv(nothing, peer, kUnusedTag)->wait(std::chrono::milliseconds(1));
      }
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the failure is the purpose
    }
  }
}

}  // namespace instep::guard
