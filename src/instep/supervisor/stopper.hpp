// Ends processes: first a signal that they may handle, then SIGKILL.
#pragma once

#include <map>
#include <span>

#include "instep/os/clock.hpp"
#include "instep/os/descriptor.hpp"

namespace instep::supervisor {

class Stopper {
 public:
  // Signals those that it has not signalled yet. One that is still writing at `kill_at`, as when it saves a
  // checkpoint, is spared until it stops writing, or until `latest`.
  void stop(std::span<const pid_t> pids, int signal, os::Time kill_at, os::Time latest);
  void kill_now();
  void advance(os::Time now);

 private:
  struct Target {
    os::Descriptor handle;
    os::Time kill_at;
    os::Time latest;
    std::uint64_t written;
  };

  std::map<pid_t, Target> targets_;
};

}  // namespace instep::supervisor
