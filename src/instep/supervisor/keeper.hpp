// The process that the user started forks the supervisor, and stays behind as the keeper. It passes signals
// on, and suspends the whole job on Ctrl-Z. Each of the two kills all of the job when the other dies.
#pragma once

#include <sys/types.h>

#include <vector>

#include "instep/os/descriptor.hpp"

namespace instep::supervisor {

struct Signal {
  int number = 0;
  bool from_terminal = false;
  bool from_keeper = false;
};

class Keeper {
 public:
  // Takes over `signals` and the orphans of this process, so it must be made while there is one thread.
  // The caller then forks.
  explicit Keeper(const std::vector<int>& signals);

  // In the parent. Returns the supervisor's wait status, once nothing of the job is left. The job also ends
  // with the process `owner`, unless that is 0.
  int keep(pid_t supervisor, pid_t owner);

  // The rest is for the child, which calls this first.
  void become_supervisor();
  // The process group that the user's shell or terminal knows, or 0 if the supervisor is still in it.
  [[nodiscard]] pid_t group() const { return group_; }
  // One of these is readable when `take_signals` has news, or a child has ended.
  [[nodiscard]] std::vector<int> descriptors() const { return {signals_.get(), supervisors_end_.get()}; }
  std::vector<Signal> take_signals();
  // As of the last `take_signals`.
  [[nodiscard]] bool gone() const { return !supervisors_end_; }

 private:
  std::vector<Signal> read_own_signals();
  void suspend(const Signal& signal);

  os::Descriptor signals_;
  os::Descriptor keepers_end_;
  os::Descriptor supervisors_end_;
  std::vector<pid_t> strangers_;  // children from before, such as a shell's process substitutions
  pid_t group_ = 0;
};

}  // namespace instep::supervisor
