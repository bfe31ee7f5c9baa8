#include "instep/loader/forks.hpp"

#include <pthread.h>
#include <sys/mman.h>

#include <array>
#include <atomic>
#include <csignal>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "instep/os/clock.hpp"
#include "instep/os/descriptor.hpp"

namespace instep::loader {
namespace {

// The handlers of a fork are not told the child's pid, so each child writes it in shared memory.
class Children {
 public:
  Children() {
    void* address = mmap(nullptr, sizeof(Pids), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    os::checked(address == MAP_FAILED ? -1 : 0, "map shared memory");
    pids_ = static_cast<Pids*>(address);
    for (std::size_t slot = 0; slot < pids_->size(); ++slot) {
      free_slots_.push_back(slot);
    }
  }

  void before_fork() {
    mutex_.lock();
    if (free_slots_.empty()) {
      forget_the_dead();
    }
    // With more children than slots, the newest ones go unnoticed.
    signature_ = nullptr;
    if (!free_slots_.empty()) {
      signature_ = &(*pids_)[free_slots_.back()];
      *signature_ = 0;
      forked_[count_] = {free_slots_.back(), os::Clock::now()};
      free_slots_.pop_back();
    }
    ++count_;
  }
  void after_fork_in_parent() { mutex_.unlock(); }
  void after_fork_in_child() {
    if (signature_ != nullptr) {
      *signature_ = getpid();
    }
  }

  [[nodiscard]] std::uint64_t count() const { return count_; }

  bool any_lives(std::uint64_t from, std::uint64_t to) {
    const std::lock_guard lock(mutex_);
    for (auto fork = forked_.lower_bound(from); fork != forked_.end() && fork->first < to;) {
      if (lives(fork->second)) {
        return true;
      }
      free_slots_.push_back(fork->second.slot);
      fork = forked_.erase(fork);
    }
    return false;
  }

 private:
  using Pids = std::array<std::atomic<pid_t>, 4096>;
  struct Fork {
    std::size_t slot;
    os::Time at;
  };
  // A fork that no child has signed by then has failed.
  static constexpr std::chrono::seconds kLongestBirth{60};

  [[nodiscard]] bool lives(const Fork& fork) const {
    const pid_t pid = (*pids_)[fork.slot];
    return pid == 0 ? os::Clock::now() - fork.at < kLongestBirth : kill(pid, 0) == 0;
  }

  void forget_the_dead() {
    std::erase_if(forked_, [&](const auto& fork) {
      const bool dead = !lives(fork.second);
      if (dead) {
        free_slots_.push_back(fork.second.slot);
      }
      return dead;
    });
  }

  std::mutex mutex_;
  Pids* pids_;
  std::atomic<pid_t>* signature_ = nullptr;
  std::vector<std::size_t> free_slots_;
  std::map<std::uint64_t, Fork> forked_;
  std::atomic<std::uint64_t> count_ = 0;
};

// Never freed, since batches may outlive static objects. A child begins with none.
std::atomic<Children*> own_children = nullptr;
thread_local Children* forking = nullptr;

Children& children() {
  [[maybe_unused]] static const int registered = pthread_atfork(
      [] {
        if ((forking = own_children) != nullptr) {
          forking->before_fork();
        }
      },
      [] {
        if (forking != nullptr) {
          forking->after_fork_in_parent();
        }
      },
      [] {
        if (forking != nullptr) {
          forking->after_fork_in_child();
        }
        own_children = nullptr;
      });
  Children* known = own_children;
  if (known == nullptr) {
    auto made = std::make_unique<Children>();
    known = own_children.compare_exchange_strong(known, made.get()) ? made.release() : known;
  }
  return *known;
}

}  // namespace

std::uint64_t forks_so_far() { return children().count(); }

bool child_lives(std::uint64_t from, std::uint64_t to) {
  return from != to && children().any_lives(from, to);
}

}  // namespace instep::loader
