#include "instep/guard/device_route.hpp"

#include <c10/util/ScopeExit.h>
#include <pthread.h>
#include <torch/library.h>

#include <map>
#include <shared_mutex>
#include <thread>

#include "instep/guard/device_watch.hpp"
#include "instep/os/process.hpp"
#include "instep/rank/member.hpp"

namespace instep::guard {
namespace {

struct WatchedGroup {
  std::shared_ptr<DeviceWatch> device;
  c10::intrusive_ptr<c10d::Store> store;  // null where the user chose the timeout
};

// The process's watched groups, and the thread that reports on them.
class Watches {
 public:
  // Never freed, since its thread runs until the process is gone. A forked child starts afresh.
  static Watches& get() {
    static Watches* watches = [] {
      pthread_atfork(nullptr, nullptr, [] { watches = new Watches; });
      return new Watches;
    }();
    return *watches;
  }

  void add(journal::GroupId id, WatchedGroup group) {
    const std::unique_lock lock(mutex_);
    groups_[id] = std::move(group);
    std::call_once(started_, [this] { std::thread([this] { report_for_ever(); }).detach(); });
  }

  WatchedGroup find(journal::GroupId id) {
    const std::shared_lock lock(mutex_);
    const auto found = groups_.find(id);
    return found == groups_.end() ? WatchedGroup{} : found->second;
  }

  void remove(journal::GroupId id) {
    const std::unique_lock lock(mutex_);
    groups_.erase(id);
  }

 private:
  [[noreturn]] void report_for_ever() {
    os::become_background_thread();
    while (true) {
      std::this_thread::sleep_for(std::chrono::milliseconds(100));
      rank::Member::unless_exiting([this] {
        const std::shared_lock lock(mutex_);
        for (const auto& [id, group] : groups_) {
          group.device->report();
        }
      });
    }
  }

  std::shared_mutex mutex_;
  std::map<journal::GroupId, WatchedGroup> groups_;
  std::once_flag started_;
};

// A coalesced block gets one Work at its end, which passes no operator. It is filed under the block's last
// call.
thread_local DeviceWatch::Call last_device_call;

void follow_coalesced(const WorkPtr& work) {
  if (const auto device = Watches::get().find(last_device_call.group).device) {
    device->follow(last_device_call, *work);
  }
}

std::shared_ptr<rank::Group> guarded(const c10d::ProcessGroup& group) {
  rank::Member* member = rank::Member::current();
  return member == nullptr ? nullptr : member->find(handle_of(group));
}

}  // namespace

void run_on_nccl(const WatchedCall& watched, const journal::Record& record, const Invocation& call,
                 const c10::Stack& stack, c10::function_ref<void()> pass_on) {
  const auto [device, store] = Watches::get().find(watched.group->id);
  DeviceWatch::Call& made = last_device_call = record;
  made.group = watched.group->id;
  made.subject = watched.serial;
  made.blocking = !call.async || record.origin == journal::Origin::ddp_gradients;
  made.thread = journal::this_thread_id();
  if (!device) {
    return pass_on();
  }
  device->enter(made);
  const auto leave = c10::make_scope_exit([&, watch = device.get()] { watch->leave(made); });
  // NCCL connects through the store, in a group's first call and in the first with each peer.
  std::optional<c10d::StoreTimeoutGuard> lifted;
  if (store && store->getTimeout() != watched.group->unchosen_timeout) {
    lifted.emplace(*store, watched.group->unchosen_timeout);
  }
  // A barrier is the one call that is known to hold its thread, so its wait can be part of a proof.
  const bool blocks = call.op == journal::Op::barrier && !call.async;
  rank::Waiting waiting(*watched.group, watched.serial, watched.patience);
  if (blocks) {
    waiting.before_sleep();
  }
  pass_on();
  const WorkPtr work = stack.back().toCustomClass<c10d::Work>();
  if (blocks) {
    if (work) {
      work->wait();
    }
  } else if (work) {
    device->follow(made, *work);
  } else if (!call.async) {
    device->follow(made, call.device);
  }
}

// For ctypes. A group is what its `_id()` gives.
extern "C" {

// `lifted_ms` is the timeout that the group has been given in place of torch's default, or 0.
C10_EXPORT void instep_watch_device(c10d::ProcessGroup* process_group, std::int64_t lifted_ms) {
  const auto group = guarded(*process_group);
  for (const c10::Device device : group ? process_group->getDeviceTypes() : std::vector<c10::Device>{}) {
    if (auto backend = process_group->getBackend(device.type()); is_nccl(*backend)) {
      if (lifted_ms != 0) {
        group->unchosen_timeout = std::chrono::milliseconds(lifted_ms);
      }
      Watches::get().add(group->id, {std::make_shared<DeviceWatch>(group, std::move(backend)),
                                     lifted_ms != 0 ? process_group->getStore() : nullptr});
    }
  }
}

C10_EXPORT void instep_release_device(c10d::ProcessGroup* process_group, bool drain) {
  const auto group = guarded(*process_group);
  if (const auto device = group ? Watches::get().find(group->id).device : nullptr) {
    if (drain) {
      device->await_collectives();
    }
    Watches::get().remove(group->id);
  }
}
}

}  // namespace instep::guard

TORCH_LIBRARY_FRAGMENT(instep, library) {
  library.def("follow_coalesced(__torch__.torch.classes.c10d.Work work) -> ()",
              instep::guard::follow_coalesced);
}
