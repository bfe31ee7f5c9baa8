// Starting, signalling and outliving processes.
#pragma once

#include <sys/types.h>

#include <optional>
#include <string>
#include <vector>

#include "instep/os/descriptor.hpp"

namespace instep::os {

struct Program {
  std::vector<std::string> argv;
  std::vector<std::string> environment;  // NAME=value
  int in = -1;                           // -1 keeps the parent's stream
  int out = -1;
  int err = -1;
  bool own_session = false;
  bool expendable = false;  // the kernel's first choice when memory runs out
};

// The child is killed if the calling thread ends. Throws std::system_error if it cannot be run.
pid_t start(const Program& program);

// Becomes readable when the process ends. It is empty if the process has gone, or the kernel is too old.
Descriptor open_process(pid_t pid);

// Goes through the handle where there is one, so that it cannot reach a stranger who got the same pid.
void send_signal(pid_t pid, const Descriptor& handle, int signal);

// The wait status of a process that has ended and is not our child, where the kernel still shows it.
std::optional<int> status_of_ended(pid_t pid, const Descriptor& handle);

// Such as "SIGSEGV".
std::string signal_name(int signal);

// Names the calling thread, and leaves the program's signals to the program's own threads.
void become_background_thread();
bool is_background_thread();

int usable_cores();

}  // namespace instep::os
