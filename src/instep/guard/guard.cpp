// The kernel on every c10d operator. It records the call, then runs it on the route of its group.

#include <c10/util/FunctionRef.h>
#include <torch/library.h>

#include <atomic>

#include "instep/guard/alone.hpp"
#include "instep/guard/device_route.hpp"
#include "instep/guard/gloo_bridge.hpp"
#include "instep/guard/gloo_route.hpp"
#include "instep/guard/gradient_wait.hpp"
#include "instep/guard/operators.hpp"
#include "instep/guard/shared_work.hpp"
#include "instep/guard/watched_work.hpp"
#include "instep/rank/member.hpp"

namespace instep::guard {
namespace {

constexpr auto kEndless = std::chrono::milliseconds::max();

// DDP's gradients come from C++, so only autograd can say whose they are.
void note_gradients(journal::Record& record) {
  // Relaxed: they only feed a hint.
  static std::atomic<int> last_pass = -1;
  static std::atomic<std::uint32_t> passes = 0;
  if (const int pass = current_backward_pass(); last_pass.exchange(pass, std::memory_order_relaxed) != pass) {
    passes.fetch_add(1, std::memory_order_relaxed);
  }
  record.origin = journal::Origin::ddp_gradients;
  record.backward_passes = passes.load(std::memory_order_relaxed);
  record.blocking = true;
}

journal::Record record_of(const Invocation& call, const rank::Group& group, bool on_gloo) {
  const rank::CallSite site = group.sites.here();
  journal::Record record{.lane = call.device.is_cpu() ? journal::Lane::cpu : journal::Lane::device,
                         .origin = site.origin,
                         .call = describe(call, group.rank),
                         .site = site.site};
  // Other backends' waits are out of sight, so each of their calls counts as awaited.
  record.blocking = !call.async || !on_gloo;
  if (site.from_engine && current_backward_pass() >= 0 && accumulating_gradient()) {
    note_gradients(record);
  }
  // A device's backward pass runs on one of autograd's threads, whose stack has none of the user's code.
  if (record.site.file == 0 && current_backward_pass() >= 0) {
    record.site = group.sites.of_backward();
  }
  return record;
}

std::chrono::milliseconds patience_of(const Invocation& call, const rank::Group& group,
                                      c10d::Backend& backend) {
  // Only rank 0 keeps the time of a monitored barrier, so that it can name who is missing.
  const bool keeps_time = call.op != journal::Op::monitored_barrier || group.rank == 0;
  if (call.timeout && keeps_time) {
    return *call.timeout;
  }
  const std::chrono::milliseconds timeout = timeout_of(backend);
  return timeout == group.unchosen_timeout ? kEndless : timeout;
}

// One call of an operator on a guarded group. Each way to run it leaves the results on the stack.
class GuardedCall {
 public:
  GuardedCall(const Operator& known, c10::Stack& stack, c10::function_ref<void()> pass_on)
      : operator_(known), stack_(stack), pass_on_(pass_on) {}

  void run(rank::Member& member, c10d::ProcessGroup& process_group, std::shared_ptr<rank::Group> group,
           Invocation&& call) {
    const auto backend = process_group.getBackend(call.device.type());
    const bool on_gloo = call.device.is_cpu() ? group->on_gloo : backend->getBackendName() == "gloo";
    const bool on_nccl = !on_gloo && is_nccl(*backend);
    // NCCL pairs sends and receives in their order, whatever their tags.
    call.tag = on_gloo || call.device.is_cpu() ? call.tag : 0;
    const auto patience = on_gloo || on_nccl ? patience_of(call, *group, *backend) : kEndless;
    record_ = record_of(call, *group, on_gloo);
    record_.timeout_ms = rank::recorded_timeout(patience);
    time_wait_for_gradients(member.meter());
    const StepPart part(operator_, call, *group, record_);
    record_.in_step = static_cast<bool>(part);
    watched_ = {std::move(group), {}, record_.call, patience, part};
    try {
      on_its_route(member, backend, on_gloo, on_nccl, std::move(call));
    } catch (...) {
      part.threw();
      throw;
    }
    if (part) {
      part.started(work_on(stack_, operator_.return_count));
    }
  }

  void alone(const Invocation& call) { answer(run_alone(call)); }

 private:
  void on_its_route(rank::Member& member, const c10::intrusive_ptr<c10d::Backend>& backend, bool on_gloo,
                    bool on_nccl, Invocation&& call) {
    if (!on_gloo) {
      return recorded([&] { on_nccl ? run_on_nccl(watched_, record_, call, stack_, pass_on_) : pass_on_(); });
    }
    const journal::Route route = watched_.group->route;
    const bool ours = call.device.is_cpu() && !call.foreign;
    const bool in_two_levels = route == journal::Route::two_levels && call.op == journal::Op::all_reduce;
    if (ours && (route == journal::Route::shared_memory || in_two_levels)) {
      return on_transport(std::move(call));
    }
    if (route != journal::Route::stock) {
      member.interrupt_on_verdict(*watched_.group, [backend] { interrupt_gloo(*backend); });
    }
    if (call.op == journal::Op::monitored_barrier) {
      return monitored_barrier_on_gloo();
    }
    const bool adapted = ours && route != journal::Route::stock && call.op != journal::Op::sparse_all_reduce;
    adapted ? adapted_to_gloo(call, *backend) : unchanged_on_gloo(*backend);
  }

  void on_transport(Invocation&& call) {
    const rank::Group& group = *watched_.group;
    validate(call, group.rank, group.size());
    const bool async = call.async;
    auto work = c10::make_intrusive<SharedWork>(watched_.group, std::move(call), record_.call,
                                                watched_.patience, watched_.part);
    work->start(record_);
    if (async) {
      group.transport->run_in_background();
    } else {
      work->settle();
    }
    if (record_.origin == journal::Origin::ddp_gradients) {
      // DDP is about to sleep on the future. Finishing the call here saves two wake-ups of threads.
      at_end_of_backward([work] { work->help(); });
    }
    answer(std::move(work));
  }

  void adapted_to_gloo(const Invocation& call, c10d::Backend& gloo) {
    rank::Group& group = *watched_.group;
    validate(call, group.rank, group.size());
    const auto staging = std::make_shared<Staging>(call, record_.call.reduce, group.rank);
    const std::lock_guard lock(group.order);
    recorded([&] {
      // Gloo's barrier waits only for Gloo's own earlier calls.
      FuturePtr earlier = call.op == journal::Op::barrier ? end_of_two_level_calls(watched_.group) : nullptr;
      answer(c10::make_intrusive<WatchedWork>(
          run_on_gloo(gloo, call, record_.call, staging, std::move(earlier)), watched_));
    });
  }

  void unchanged_on_gloo(c10d::Backend& gloo) {
    try {
      recorded(pass_on_);
    } catch (const c10::Error&) {
      // The judge has lost track of the group, so Gloo must keep its time again.
      if (timeout_of(gloo) == watched_.group->unchosen_timeout) {
        gloo.setTimeout(kProcessGroupDefaultTimeout);
      }
      throw;
    }
    stack_.back() =
        WorkPtr(c10::make_intrusive<WatchedWork>(stack_.back().toCustomClass<c10d::Work>(), watched_));
  }

  void monitored_barrier_on_gloo() {
    watched_.serial = watched_.group->record(record_);
    rank::Waiting waiting(*watched_.group, watched_.serial, watched_.patience);
    waiting.before_sleep();
    try {
      pass_on_();
    } catch (const std::exception&) {
      std::rethrow_exception(watched_.failed(std::current_exception()));
    }
  }

  // The record comes first, since a backend may block in its first call, or crash on a mismatch.
  void recorded(c10::function_ref<void()> start) {
    watched_.serial = watched_.group->record(record_);
    try {
      start();
    } catch (const std::exception& error) {
      // A call on a connection that has failed did happen, as far as the program is concerned.
      const bool made = dynamic_cast<const c10::DistError*>(&error) != nullptr ||
                        dynamic_cast<const c10::Error*>(&error) == nullptr;
      using Kind = journal::Record::Kind;
      watched_.group->record({.kind = made ? Kind::wait_failed : Kind::withdrawn,
                              .site = record_.site,
                              .subject = watched_.serial});
      throw;
    }
  }

  void answer(WorkPtr work) {
    torch::jit::drop(stack_, operator_.argument_count - (operator_.return_count == 2 ? 1 : 0));
    if (operator_.return_count == 0) {
      work->wait();
    } else {
      stack_.emplace_back(std::move(work));
    }
  }

  const Operator& operator_;
  c10::Stack& stack_;
  c10::function_ref<void()> pass_on_;
  journal::Record record_;
  WatchedCall watched_;
};

class Guard final : public c10::OperatorKernel {
 public:
  explicit Guard(const Operator& known) : operator_(known) {}

  void operator()(const c10::OperatorHandle& handle, c10::DispatchKeySet keys, c10::Stack* stack) {
    const auto pass_on = [&] {
      constexpr c10::DispatchKeySet kBelow(c10::DispatchKeySet::FULL_AFTER, c10::DispatchKey::BackendSelect);
      handle.redispatchBoxed(keys & kBelow, stack);
    };
    const Operator::Arguments arguments = torch::jit::last(*stack, operator_.argument_count);
    const auto process_group = operator_.group(arguments);
    rank::Member* member = rank::Member::current();
    auto group = member == nullptr ? nullptr : member->find(handle_of(*process_group));
    if (!group || keys.has(c10::DispatchKey::Meta)) {
      return pass_on();
    }
    if (rank::is_alone(current_backward_pass() >= 0)) {
      return GuardedCall(operator_, *stack, pass_on).alone(operator_.read(arguments, 1));
    }
    Invocation call = operator_.read(arguments, group->size());
    // A captured call runs only in replays, which bypass the guard.
    if (!(call.device.is_cpu() && group->on_gloo) && is_capturing(call.device)) {
      return pass_on();
    }
    // Only Gloo says which send a recv from any rank has met.
    if (call.root == journal::kAnyRank && !group->on_gloo) {
      group->record({.kind = journal::Record::Kind::withdrawn});
      return pass_on();
    }
    if (call.op == journal::Op::gather && call.root != group->rank) {
      call.steps[0].outputs = {};
    }
    GuardedCall(operator_, *stack, pass_on).run(*member, *process_group, std::move(group), std::move(call));
  }

 private:
  Operator operator_;
};

}  // namespace
}  // namespace instep::guard

// BackendSelect comes after autograd and Python's modes, and before the real backend, which stays registered.
TORCH_LIBRARY_IMPL(c10d, BackendSelect, library) {
  using instep::guard::Operator;
  for (const Operator::Form& form : Operator::forms()) {
    if (const auto handle =
            c10::Dispatcher::singleton().findSchema({std::string("c10d::") + form.name, ""})) {
      library.impl(form.name, torch::CppFunction::makeFromBoxedFunctor(
                                  std::make_unique<instep::guard::Guard>(Operator(form, handle->schema()))));
    }
  }
}
