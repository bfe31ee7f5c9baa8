// The one way to wait for another thread or process: spin briefly, then sleep on a futex.
#pragma once

#include <atomic>
#include <cstdint>

#include "instep/os/clock.hpp"

namespace instep::os {

// Orders a store before a later load of another variable.
inline void full_fence() {
#if defined(__SANITIZE_THREAD__)
  // ThreadSanitizer does not model fences, and GCC refuses them under it.
  static std::atomic<int> word;
  word.fetch_add(0, std::memory_order_seq_cst);
#else
  std::atomic_thread_fence(std::memory_order_seq_cst);
#endif
}

// A sleeper arms the bell, looks at its condition once more, and sleeps. Whoever changes the condition
// rings, which costs a system call only if the bell is armed. Zeroed shared memory is a valid bell.
class Bell {
 public:
  using Ticket = std::uint32_t;

  [[nodiscard]] Ticket arm() {
    // Relaxed: the fence pairs with the ringer's, so either it sees the bit or we see its change.
    const Ticket ticket = word_.fetch_or(kArmed, std::memory_order_relaxed) | kArmed;
    full_fence();
    return ticket;
  }

  // Returns on a ring since `arm`, at the deadline, or for no reason.
  void sleep(Ticket ticket, Time deadline);

  void ring() {
    full_fence();
    ring_after_fence();
  }

  // For ringing many bells after one `full_fence`.
  void ring_after_fence() {
    // Relaxed: ordered by the caller's fence.
    if ((word_.load(std::memory_order_relaxed) & kArmed) != 0) {
      wake();
    }
  }

 private:
  static constexpr Ticket kArmed = 1;

  void wake();

  std::atomic<Ticket> word_;
};

// Paces a polling loop. It soon yields the core, since there may be more ranks than cores.
class Spinner {
 public:
  // False once the caller should sleep.
  bool spin() {
    if (++turns_ > kBusyTurns) {
      return yield();
    }
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("isb");
#endif
    return true;
  }

  void restart() { turns_ = 0; }

 private:
  static constexpr std::uint64_t kBusyTurns = 64;

  bool yield();

  std::uint64_t turns_ = 0;
  Time until_;
};

}  // namespace instep::os
