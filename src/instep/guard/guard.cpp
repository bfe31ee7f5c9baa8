// The kernel on every c10d operator. It records the call, then runs it on the route of its group.

#include <torch/library.h>

#include <atomic>

#include "instep/guard/gloo_route.hpp"
#include "instep/guard/operators.hpp"
#include "instep/guard/shared_work.hpp"
#include "instep/guard/watched_work.hpp"
#include "instep/rank/member.hpp"

namespace instep::guard {
namespace {

constexpr auto kEndless = std::chrono::milliseconds::max();

// DDP's gradients come from C++, so only autograd can say whose they are.
void note_gradients(journal::Record& record, rank::CallSites& sites) {
  // Relaxed: they only feed a hint.
  static std::atomic<int> last_pass = -1;
  static std::atomic<std::uint32_t> passes = 0;
  if (const int pass = current_backward_pass(); last_pass.exchange(pass, std::memory_order_relaxed) != pass) {
    passes.fetch_add(1, std::memory_order_relaxed);
  }
  record.origin = journal::Origin::ddp_gradients;
  record.backward_passes = passes.load(std::memory_order_relaxed);
  record.blocking = true;
  record.site = record.site.file != 0 ? record.site : sites.of_backward();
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
    note_gradients(record, group.sites);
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

class Guard final : public c10::OperatorKernel {
 public:
  explicit Guard(const Operator& known) : operator_(known) {}

  void operator()(const c10::OperatorHandle& handle, c10::DispatchKeySet keys, c10::Stack* stack) {
    const auto pass_on = [&] {
      handle.redispatchBoxed(
          keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, c10::DispatchKey::BackendSelect),
          stack);
    };
    const Operator::Arguments arguments = torch::jit::last(*stack, operator_.argument_count);
    const auto process_group = operator_.group(arguments);
    rank::Member* member = rank::Member::current();
    std::shared_ptr<rank::Group> group =
        member == nullptr ? nullptr : member->find(handle_of(*process_group));
    if (!group || keys.has(c10::DispatchKey::Meta)) {
      return pass_on();
    }
    Invocation call = operator_.read(arguments, group->size());
    // One rank may replay a graph, unseen, where another makes the call itself. And only Gloo says which
    // send a recv from any rank has met.
    if (is_capturing(call.device) || (call.root == journal::kAnyRank && !group->on_gloo)) {
      group->record({.kind = journal::Record::Kind::withdrawn});
      return pass_on();
    }
    if (call.op == journal::Op::gather && call.root != group->rank) {
      call.steps[0].outputs = {};
    }
    const auto backend = process_group->getBackend(call.device.type());
    const bool on_gloo = call.device.is_cpu() ? group->on_gloo : backend->getBackendName() == "gloo";
    // NCCL pairs sends and receives in their order, whatever their tags.
    call.tag = on_gloo || call.device.is_cpu() ? call.tag : 0;
    const auto patience =
        on_gloo || backend->getBackendName() == "nccl" ? patience_of(call, *group, *backend) : kEndless;
    journal::Record record = record_of(call, *group, on_gloo);
    record.timeout_ms = rank::recorded_timeout(patience);
    if (!on_gloo) {
      run_recorded(*group, record, [&](journal::Serial) { pass_on(); });
      return;
    }
    WatchedCall watched{group, {}, record.call, patience};
    const bool ours = call.device.is_cpu() && !call.foreign;
    if (ours && group->route == journal::Route::shared_memory) {
      validate(call, group->rank, group->size());
      return answer(*stack, run_shared(std::move(group), std::move(call), record, watched.patience));
    }
    if (group->route != journal::Route::stock) {
      member->interrupt_on_verdict(*group, [backend] { interrupt_gloo(*backend); });
    }
    if (call.op == journal::Op::monitored_barrier) {
      return monitored_barrier_on_gloo(watched, record, pass_on);
    }
    if (ours && group->route == journal::Route::gloo && call.op != journal::Op::sparse_all_reduce) {
      validate(call, group->rank, group->size());
      const auto staging = std::make_shared<Staging>(call, record.call.reduce, group->rank);
      const std::lock_guard lock(group->order);
      run_recorded(*group, record, [&](journal::Serial serial) {
        watched.serial = serial;
        answer(*stack,
               c10::make_intrusive<WatchedWork>(run_on_gloo(*backend, call, record.call, staging), watched));
      });
      return;
    }
    run_recorded(*group, record, [&](journal::Serial serial) {
      watched.serial = serial;
      try {
        pass_on();
      } catch (const c10::Error&) {
        // The judge is about to lose track of the group, so Gloo must keep its time again.
        if (timeout_of(*backend) == group->unchosen_timeout) {
          backend->setTimeout(kProcessGroupDefaultTimeout);
        }
        throw;
      }
      stack->back() =
          WorkPtr(c10::make_intrusive<WatchedWork>(stack->back().toCustomClass<c10d::Work>(), watched));
    });
  }

 private:
  // The record comes first, since a backend may block in its first call, or crash on a mismatch.
  template <typename Run>
  static void run_recorded(rank::Group& group, const journal::Record& record, Run run) {
    const journal::Serial serial = group.record(record);
    try {
      run(serial);
    } catch (const std::exception& error) {
      // A call on a connection that has failed did happen, as far as the program is concerned.
      const bool made = dynamic_cast<const c10::DistError*>(&error) != nullptr ||
                        dynamic_cast<const c10::Error*>(&error) == nullptr;
      using Kind = journal::Record::Kind;
      group.record(
          {.kind = made ? Kind::wait_failed : Kind::withdrawn, .site = record.site, .subject = serial});
      throw;
    }
  }

  template <typename PassOn>
  static void monitored_barrier_on_gloo(WatchedCall& watched, const journal::Record& record, PassOn pass_on) {
    watched.serial = watched.group->record(record);
    rank::Waiting waiting(*watched.group, watched.serial, watched.patience);
    waiting.before_sleep();
    try {
      pass_on();
    } catch (const std::exception&) {
      std::rethrow_exception(watched.failed(std::current_exception()));
    }
  }

  static WorkPtr run_shared(std::shared_ptr<rank::Group> group, Invocation call,
                            const journal::Record& record, std::chrono::milliseconds patience) {
    collective::Transport& transport = *group->transport;
    const bool async = call.async;
    auto work = c10::make_intrusive<SharedWork>(std::move(group), std::move(call), record.call, patience);
    work->start(record);
    if (!async) {
      work->settle();
      return work;
    }
    transport.run_in_background();
    if (record.origin == journal::Origin::ddp_gradients) {
      // DDP is about to sleep on the future. Finishing the call here saves two wake-ups of threads.
      at_end_of_backward([work] { work->help(); });
    }
    return work;
  }

  void answer(c10::Stack& stack, WorkPtr work) const {
    torch::jit::drop(stack, operator_.argument_count - (operator_.return_count == 2 ? 1 : 0));
    if (operator_.return_count == 0) {
      work->wait();
    } else {
      stack.emplace_back(std::move(work));
    }
  }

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
