// Ends processes: first a signal that they may handle, then SIGKILL.
#pragma once

#include <map>
#include <span>

#include "instep/os/clock.hpp"
#include "instep/os/descriptor.hpp"

namespace instep::supervisor {

// A helper of Python or torch that removes the others' shared memory when they are gone, and then ends.
bool is_janitor(pid_t pid);

// Kills, and waits for, all but the trees of `except`. Gives up on what is stuck in the kernel.
void kill_descendants(std::span<const pid_t> except);

class Stopper {
 public:
  // Signals those that it has not signalled yet. One that is still writing at `kill_at`, as when it saves a
  // checkpoint, is spared until it stops writing, or until `latest`. Janitors get no signal, and more time.
  void stop(std::span<const pid_t> pids, int signal, os::Time kill_at, os::Time latest);
  void kill_now();
  void advance(os::Time now);

 private:
  struct Target {
    os::Descriptor handle;
    os::Time kill_at;
    os::Time latest;
    std::uint64_t written;
    bool janitor;
  };

  std::map<pid_t, Target> targets_;
};

}  // namespace instep::supervisor
