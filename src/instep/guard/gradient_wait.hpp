// Times DDP's wait for its gradients, which is on futures and so passes no code of ours.
#pragma once

#include <memory>

#include "instep/guard/torch_versions.hpp"
#include "instep/journal/activity.hpp"

namespace instep::guard {

// For every call. DDP waits in a callback at the end of the backward pass, which it queues after its last
// call. So a callback that is queued now runs before that one, and one that this queues runs after it.
inline void time_wait_for_gradients(journal::Meter& meter) {
  // Relaxed: it carries no other data.
  static std::atomic<int> last_pass = -1;
  const int pass = current_backward_pass();
  if (pass < 0 || pass == last_pass.load(std::memory_order_relaxed) || !accumulating_gradient()) {
    return;
  }
  last_pass.store(pass, std::memory_order_relaxed);
  meter.count(journal::Milestone::backward_pass);
  at_end_of_backward([&meter] {
    // If DDP's callback throws, the wait ends when the pass is freed.
    const auto wait = std::make_shared<journal::Meter::Wait>(meter, journal::Awaited::peers);
    at_end_of_backward([wait] { wait->end(); });
  });
}

}  // namespace instep::guard
