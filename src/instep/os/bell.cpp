#include "instep/os/bell.hpp"

#include <linux/futex.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <climits>
#include <ctime>

namespace instep::os {
namespace {

// A few times what it costs to sleep and be woken in a virtual machine.
constexpr std::chrono::microseconds kSpinTime{300};

}  // namespace

void Bell::sleep(Ticket ticket, Time deadline) {
  const auto seconds = std::chrono::floor<std::chrono::seconds>(deadline.time_since_epoch());
  const timespec until{.tv_sec = seconds.count(), .tv_nsec = (deadline.time_since_epoch() - seconds).count()};
  syscall(SYS_futex, &word_, FUTEX_WAIT_BITSET, ticket, deadline == kNever ? nullptr : &until, nullptr,
          FUTEX_BITSET_MATCH_ANY);
}

void Bell::wake() {
  // Relaxed: the word carries no data. Adding one disarms it and voids every ticket.
  Ticket seen = word_.load(std::memory_order_relaxed);
  if ((seen & kArmed) != 0 && word_.compare_exchange_strong(seen, seen + 1, std::memory_order_relaxed)) {
    syscall(SYS_futex, &word_, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
  }
}

bool Spinner::yield() {
  const Time now = Clock::now();
  if (turns_ == kBusyTurns + 1) {
    until_ = now + kSpinTime;
  }
  if (now >= until_) {
    return false;
  }
  sched_yield();
  return true;
}

}  // namespace instep::os
