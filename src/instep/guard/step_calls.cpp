#include "instep/guard/step_calls.hpp"

#include <deque>

#include "instep/guard/drain.hpp"

namespace instep::guard {
namespace {

c10::Stream stream_in_use(c10::Device device) {
  return c10::impl::VirtualGuardImpl(device.type()).getStream(device);
}

bool succeeded(c10d::Work& work) { return work.isCompleted() && !work.exception(); }

// The calls of the open step that may not have finished.
class OpenCalls final : public rank::StepCalls {
 public:
  OpenCalls() { rank::Transaction::install(*this); }

  // Relaxed: it carries no other data.
  void note_device(c10::Device device) { own_device_.store(device.index(), std::memory_order_relaxed); }

  void add(WorkPtr work, c10::Device device, bool message) {
    const c10::Stream stream = stream_in_use(device);
    // Freed after the lock, since freeing a tensor may take the GIL.
    c10::SmallVector<WorkPtr, 4> done;
    const std::lock_guard lock(mutex_);
    if (std::ranges::find(streams_, stream) == streams_.end()) {
      streams_.push_back(stream);
    }
    // A Work holds its tensors, which the step may need the room of.
    std::deque<WorkPtr>& works = message ? messages_ : collectives_;
    for (; !works.empty() && succeeded(*works.front()); works.pop_front()) {
      done.push_back(std::move(works.front()));
    }
    if (work) {
      works.push_back(std::move(work));
    }
  }

  void drain(const rank::Group& group, std::uintptr_t handle, const step::Drain& call) override {
    for_core([&] {
      Drained drained =
          start_drain(group, group_of(handle), call, own_device_.load(std::memory_order_relaxed));
      add(std::move(drained.work), drained.device, call.channel.kind == step::Channel::Kind::message);
    });
  }

  void finish(bool messages_too) override {
    for_core([&] {
      wait_for_all(collectives_);
      if (messages_too) {
        wait_for_all(messages_);
      }
      std::unique_lock lock(mutex_);
      const std::vector<c10::Stream> streams = streams_;
      lock.unlock();
      // On a device, those waits have only held up the current stream.
      for (const c10::Stream stream : streams) {
        stream.synchronize();
        if (const c10::Stream current = stream_in_use(stream.device()); current != stream) {
          current.synchronize();
        }
      }
    });
  }

  void forget() override {
    while (take_first(collectives_) || take_first(messages_)) {
    }
    const std::lock_guard lock(mutex_);
    streams_.clear();
  }

 private:
  // The core does not know torch's errors.
  static void for_core(c10::function_ref<void()> action) {
    try {
      action();
    } catch (const c10::DistError& error) {
      throw rank::Echo(error.msg());
    } catch (const c10::Error& error) {
      throw std::runtime_error(error.msg());
    }
  }

  void wait_for_all(std::deque<WorkPtr>& works) {
    while (const WorkPtr work = take_first(works)) {
      // A second wait for one of Gloo's messages would never end.
      if (!succeeded(*work)) {
        work->wait();
      }
    }
  }

  WorkPtr take_first(std::deque<WorkPtr>& works) {
    const std::lock_guard lock(mutex_);
    WorkPtr first;
    if (!works.empty()) {
      first = std::move(works.front());
      works.pop_front();
    }
    return first;
  }

  std::atomic<c10::DeviceIndex> own_device_ = -1;
  std::mutex mutex_;
  std::deque<WorkPtr> collectives_;
  std::deque<WorkPtr> messages_;
  std::vector<c10::Stream> streams_;
};

// Never destroyed, since its tensors must not be freed after Python has shut down.
OpenCalls& open_calls = *new OpenCalls;

}  // namespace

StepPart::StepPart(const Operator& known, const Invocation& call, const rank::Group& group,
                   const journal::Record& record)
    : transaction_(rank::Transaction::current()),
      device_(call.device),
      message_(record.call.point_to_point()) {
  if (!device_.is_cpu()) {
    open_calls.note_device(device_);
  }
  if (!transaction_) {
    return;
  }
  try {
    admitted_ = transaction_->admit(group, record, current_backward_pass() >= 0,
                                    [&] { return describe_for_drain(known, call); });
  } catch (const rank::Echo& echo) {
    throw_echo(echo.what());
  }
  if (call.foreign) {
    threw();
  }
}

void StepPart::started(WorkPtr work) const {
  if (*this) {
    open_calls.add(std::move(work), device_, message_);
  }
}

void StepPart::threw() const {
  if (*this) {
    transaction_->spoil();
  }
}

std::exception_ptr StepPart::echo_if_drained() const {
  return *this && transaction_->was_drained(admitted_) ? make_echo(rank::Transaction::lost_text()) : nullptr;
}

void StepPart::throw_if_drained() const {
  if (const std::exception_ptr echo = echo_if_drained()) {
    std::rethrow_exception(echo);
  }
}

}  // namespace instep::guard
