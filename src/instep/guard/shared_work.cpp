#include "instep/guard/shared_work.hpp"

#include "instep/collective/moves.hpp"
#include "instep/guard/sparse.hpp"
#include "instep/rank/member.hpp"

namespace instep::guard {
namespace {

template <typename Spans>
auto vector_of(const Spans& spans) {
  return std::vector(spans.begin(), spans.end());
}

std::unique_ptr<collective::Algorithm> algorithm_for(const Invocation& call, const StagedStep& step,
                                                     collective::Place place) {
  using collective::Input;
  using collective::Output;
  using collective::Share;
  using journal::Op;
  const bool root = call.root == place.rank;
  const auto only_from_root = [&] {
    std::vector<Output> outputs(place.ranks);
    outputs[call.root] = step.outputs[0];
    return outputs;
  };
  switch (call.op) {
    case Op::broadcast:
      return std::make_unique<Share>(place, root ? step.outputs[0] : Input{},
                                     root ? std::vector<Output>{} : only_from_root());
    case Op::all_reduce:
      return std::make_unique<collective::AllReduce>(place, step.outputs[0], step.reducer());
    case Op::sparse_all_reduce:
      return std::make_unique<collective::Collect>(place, step.inputs[0]);
    case Op::reduce:
      return std::make_unique<collective::AllReduce>(place, step.outputs[0], step.reducer(), call.root);
    case Op::all_gather:
      return std::make_unique<Share>(place, step.inputs[0], vector_of(step.outputs));
    case Op::gather:
      return std::make_unique<Share>(place, step.inputs[0], vector_of(step.outputs), !root);
    case Op::scatter:
      return std::make_unique<collective::Deal>(
          place, root ? vector_of(step.inputs) : std::vector<Input>(place.ranks), only_from_root());
    case Op::reduce_scatter:
      return std::make_unique<collective::ReduceScatter>(place, vector_of(step.inputs), step.outputs[0],
                                                         step.reducer());
    case Op::all_to_all:
      return std::make_unique<collective::Deal>(place, vector_of(step.inputs), vector_of(step.outputs));
    default:
      return std::make_unique<Share>(place, Input{}, std::vector<Output>{});
  }
}

// The group's backend is still called gloo, and tools that read profiles look for its names.
const char* profiler_title(const Invocation& call) {
  static constexpr std::array kTitles{
      "gloo:barrier",    "gloo:barrier",    "gloo:broadcast", "gloo:all_reduce", "gloo:sparse_all_reduce",
      "gloo:reduce",     "gloo:all_gather", "gloo:gather",    "gloo:scatter",    "gloo:reduce_scatter",
      "gloo:all_to_all", "gloo:send",       "gloo:recv"};
  if (!at::hasCallbacks()) {
    return nullptr;
  }
  return call.root == journal::kAnyRank ? "gloo:recvAnySource"
                                        : kTitles.at(static_cast<std::size_t>(call.op));
}

std::optional<std::vector<at::Tensor>> profiled_inputs(const Invocation& call) {
  if (!at::hasCallbacks()) {
    return std::nullopt;
  }
  std::vector<at::Tensor> inputs;
  for (const Step& step : call.steps) {
    const Side& side =
        step.inputs.tensors.empty() && call.op != journal::Op::scatter ? step.outputs : step.inputs;
    inputs.insert(inputs.end(), side.tensors.begin(), side.tensors.end());
  }
  return inputs;
}

}  // namespace

SharedWork::SharedWork(std::shared_ptr<rank::Group> group, Invocation invocation,
                       const journal::Call& described, std::chrono::milliseconds patience, StepPart part)
    : Work(group->rank, c10d::OpType::UNKNOWN, profiler_title(invocation), profiled_inputs(invocation)),
      group_(std::move(group)),
      invocation_(std::move(invocation)),
      staging_(invocation_, described.reduce, group_->rank),
      patience_(patience),
      part_(std::move(part)) {
  call = described;
  if (call.point_to_point()) {
    message = staging_.steps[0].outputs[0];
    return;
  }
  timeout = patience;
  if (group_->route == journal::Route::two_levels) {
    plan_two_levels();
    return;
  }
  for (const StagedStep& step : staging_.steps) {
    step_list_.push_back(
        algorithms_.emplace_back(algorithm_for(invocation_, step, group_->transport->place())).get());
  }
  steps = {step_list_.data(), step_list_.size()};
  if (call.op == journal::Op::sparse_all_reduce) {
    staging_.before_finish([this] {
      sum_sparse_into(invocation_.steps[0].outputs.tensors[0],
                      static_cast<collective::Collect&>(*steps[0]).results());
    });
  }
}

// Coalesced tensors have been packed into one.
void SharedWork::plan_two_levels() {
  const StagedStep& step = staging_.steps[0];
  const bool average = step.reduce == journal::ReduceOp::avg;
  if (average) {
    staging_.divide_before_finish(step.outputs[0], step.type, group_->size());
  }
  two_levels_ =
      std::make_unique<collective::TwoLevels>(*group_->transport, call, step.outputs[0], dtype_of(step.type),
                                              average ? journal::ReduceOp::sum : step.reduce);
  steps = two_levels_->steps();
}

void SharedWork::start(const journal::Record& record) {
  const std::lock_guard lock(group_->order);
  serial_ = group_->record(record);
  self_ = c10::intrusive_ptr<SharedWork>::reclaim_copy(this);
  group_->transport->submit(*this);
}

bool SharedWork::settle(std::chrono::milliseconds limit) {
  rank::Waiting waiting(*group_, serial_, std::min(limit, patience_));
  // As on Gloo, the timeout of a send or recv counts from the wait, and passing it breaks the group.
  const bool breaks = call.point_to_point();
  if (group_->transport->wait(*this, os::after(breaks ? std::min(limit, patience_) : limit), &waiting)) {
    return true;
  }
  if (breaks) {
    group_->transport->break_group(collective::Reason::timed_out);
    group_->transport->wait(*this);
  }
  return breaks;
}

bool SharedWork::wait(std::chrono::milliseconds limit) {
  try {
    if (!isCompleted() && !settle(limit == kNoTimeout ? std::chrono::milliseconds::max() : limit)) {
      throw_echo(std::string(rank::kEchoPrefix) + "Operation timed out! " + std::string(name_of(call.op)) +
                 " goes on in the background");
    }
    Work::wait(kNoTimeout);
  } catch (const c10::DistBackendError&) {
    rank::Member::stay_if_exiting();
    group_->record(
        {.kind = journal::Record::Kind::wait_failed, .site = group_->sites.here().site, .subject = serial_});
    throw;
  }
  // That has no data, and is waited for inside its operator, where an error would mean that it was not made.
  if (call.op != journal::Op::monitored_barrier) {
    part_.throw_if_drained();
  }
  return true;
}

void SharedWork::on_success() noexcept {
  try {
    staging_.finish();
  } catch (...) {
    error_ = std::current_exception();
  }
}

std::exception_ptr SharedWork::note_failure() {
  if (failure.cause.reason == collective::Reason::timed_out &&
      failure.cause.rank == group_->transport->place().rank) {
    group_->record({.kind = journal::Record::Kind::timed_out, .subject = serial_});
  }
  failure.missing.resize(invocation_.name_all_missing ? failure.missing.size()
                                                      : std::min<std::size_t>(1, failure.missing.size()));
  if (!two_levels_) {
    return make_echo(group_->explain(call, failure));
  }
  const std::string detail = two_levels_->abandon();
  // The transport numbers only this host's members.
  const std::vector<journal::Rank> places = group_->local_members();
  const auto in_group = [&](journal::Rank local) {
    return local == journal::kAnyRank ? local : places.at(local);
  };
  failure.cause.rank = in_group(failure.cause.rank);
  std::ranges::transform(failure.missing, failure.missing.begin(), in_group);
  return make_echo(group_->explain(call, failure) + (detail.empty() ? "" : " (" + detail + ")"));
}

void SharedWork::on_done() noexcept {
  using Kind = journal::Record::Kind;
  const auto self = std::move(self_);
  if (call.root == journal::kAnyRank && source != journal::kAnyRank) {
    group_->record({.kind = Kind::received, .call = {.root = source}, .subject = serial_});
  }
  if (failure.cause) {
    error_ = note_failure();
  }
  std::unique_lock lock(mutex_);
  ended_ = true;
  const FuturePtr future = future_;
  lock.unlock();
  if (future) {
    complete(*future);
  }
  finish(error_);
}

void SharedWork::complete(c10::ivalue::Future& future) {
  const std::exception_ptr error = error_ ? error_ : part_.echo_if_drained();
  error ? future.setError(error) : future.markCompleted(results_of(invocation_));
}

FuturePtr SharedWork::getFuture() {
  if (!finished()) {
    group_->record({.kind = journal::Record::Kind::future_taken, .subject = serial_});
  }
  const std::lock_guard lock(mutex_);
  if (!future_) {
    future_ = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors());
    if (ended_) {
      complete(*future_);
    }
  }
  return future_;
}

}  // namespace instep::guard
