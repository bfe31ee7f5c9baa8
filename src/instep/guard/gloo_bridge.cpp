#include "instep/guard/gloo_bridge.hpp"

#include <ATen/ThreadLocalState.h>

#include <future>
#include <set>

#include "instep/guard/gloo_route.hpp"
#include "instep/rank/member.hpp"

namespace instep::guard {
namespace {

// Gloo keeps the caller's thread state with each call. One that holds no Python object lets its threads run
// and end without the GIL, and keeps the parts of a call out of profiles.
const at::ThreadLocalState& empty_thread_state() {
  static const auto* state = std::async(std::launch::async, [] { return new at::ThreadLocalState; }).get();
  return *state;
}

class GlooBridge final : public collective::Bridge {
 public:
  explicit GlooBridge(c10::intrusive_ptr<c10d::Backend> gloo)
      : Bridge(gloo->getSize()), gloo_(std::move(gloo)) {}

  void gather(collective::Input own, collective::Output all, Done done) override {
    start(done, [&](c10d::Backend& gloo) {
      std::vector<at::Tensor> inputs{tensor_over(own)};
      std::vector<std::vector<at::Tensor>> outputs(1);
      for (int host = 0; host < hosts; ++host) {
        outputs[0].push_back(tensor_over(collective::piece_of(all, host, own.size())));
      }
      return gloo.allgather(outputs, inputs);
    });
  }

  [[nodiscard]] bool can_reduce(journal::DType dtype) const override {
    return gloo_type_of(dtype).has_value();
  }

  void reduce(collective::Output data, journal::DType dtype, journal::ReduceOp op, Done done) override {
    start(done, [&](c10d::Backend& gloo) {
      std::vector<at::Tensor> tensors{tensor_over(data, gloo_type_of(dtype).value())};
      c10d::AllreduceOptions options;
      options.reduceOp = torch_op_of(op);
      return gloo.allreduce(tensors, options);
    });
  }

  void interrupt() override {
    const std::lock_guard lock(mutex_);
    if (gloo_ && !std::exchange(interrupted_, true)) {
      interrupt_gloo(*gloo_);
    }
  }

  void close() override {
    const std::lock_guard lock(mutex_);
    // Gloo's destructor waits for its calls, and another thread may have yet to abandon one.
    if (gloo_ && *under_way_ != 0 && !interrupted_) {
      interrupt_gloo(*gloo_);
    }
    gloo_.reset();
  }

 private:
  void start(const Done& done, c10::function_ref<WorkPtr(c10d::Backend&)> call) {
    const std::lock_guard lock(mutex_);
    if (!gloo_) {
      return done("the group was destroyed");
    }
    FuturePtr future;
    try {
      const at::ThreadLocalStateGuard plain(thread_state_);
      future = call(*gloo_)->getFuture();
    } catch (const std::exception& error) {
      return done(error.what());
    }
    ++*under_way_;
    // It must not hold the backend, whose own thread would then have to join itself.
    future->addCallback([done, under_way = under_way_](c10::ivalue::Future& ended) {
      --*under_way;
      done(ended.hasError() ? "Gloo: " + ended.tryRetrieveErrorMessage() : "");
    });
  }

  const at::ThreadLocalState& thread_state_ = empty_thread_state();
  std::mutex mutex_;
  c10::intrusive_ptr<c10d::Backend> gloo_;
  bool interrupted_ = false;
  std::shared_ptr<std::atomic<int>> under_way_ = std::make_shared<std::atomic<int>>(0);
};

// A request with no steps, which ends when its turn comes. It owns itself.
class Turn final : public collective::Request {
 public:
  Turn(std::shared_ptr<rank::Group> group, FuturePtr future)
      : group_(std::move(group)), future_(std::move(future)) {}

 private:
  void on_done() noexcept override {
    const std::unique_ptr<Turn> self(this);
    failure.cause
        ? future_->setError(std::make_exception_ptr(std::runtime_error("an earlier all_reduce has failed")))
        : future_->markCompleted();
  }

  std::shared_ptr<rank::Group> group_;
  FuturePtr future_;
};

}  // namespace

FuturePtr end_of_two_level_calls(const std::shared_ptr<rank::Group>& group) {
  if (group->route != journal::Route::two_levels || group->transport->idle()) {
    return {};
  }
  auto future = c10::make_intrusive<c10::ivalue::Future>(c10::NoneType::get());
  group->transport->submit(*std::make_unique<Turn>(group, future).release());
  group->transport->run_in_background();
  return future;
}

// These are for ctypes. Groups are what their `_id()` gives.

// Says whether the group needs a bridge. If so, `seat` gets this rank's place on its host, that host's place
// among the group's hosts, and their number.
extern "C" C10_EXPORT bool instep_needs_bridge(c10d::ProcessGroup* process_group, std::array<int, 3>* seat) {
  const auto group = rank::Member::current()->find(handle_of(*process_group));
  if (group->route != journal::Route::two_levels) {
    return false;
  }
  std::set<int> hosts;
  for (journal::Rank place = 0; place < group->size(); ++place) {
    hosts.insert(group->host_of(place));
  }
  const auto own = std::distance(hosts.begin(), hosts.find(group->host_of(group->rank)));
  *seat = {group->local_place(), static_cast<int>(own), static_cast<int>(hosts.size())};
  return true;
}

// Ends the making of the group. `holder` serves only to pass its backend.
extern "C" C10_EXPORT void instep_attach_bridge(c10d::ProcessGroup* process_group,
                                                c10d::ProcessGroup* holder) {
  const auto group = rank::Member::current()->find(handle_of(*process_group));
  group->transport->set_bridge(std::make_unique<GlooBridge>(holder->getBackend(c10::DeviceType::CPU)));
  group->record({.kind = journal::Record::Kind::wait_ended});
}

}  // namespace instep::guard
