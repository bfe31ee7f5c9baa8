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
  pid_t group = 0;          // the process group to join; 0 is the parent's
  bool expendable = false;  // the kernel's first choice when memory runs out
};

// The child is killed if the calling thread ends. Throws std::system_error if it cannot be run.
pid_t start(const Program& program);

// Like fork, but the child goes to the nearest subreaper, in a session of its own, and is killed when that
// ends. The caller must have one thread, and is not told the child's pid. Returns whether this is the child.
bool fork_for(pid_t subreaper);

// For this process alone: what `start` runs keeps the limit that the user set.
void raise_file_limit();

// Becomes readable when the process ends. It is empty if the process has gone, or the kernel is too old.
Descriptor open_process(pid_t pid);

// Goes through the handle where there is one, so that it cannot reach a stranger who got the same pid.
void send_signal(pid_t pid, const Descriptor& handle, int signal);

void signal_main_thread(pid_t pid, int signal);

// The wait status of a process that has ended and is not our child, where the kernel still shows it.
std::optional<int> status_of_ended(pid_t pid, const Descriptor& handle);

// Such as "SIGSEGV".
std::string signal_name(int signal);

// Names the calling thread, and leaves the program's signals to the program's own threads.
void become_background_thread();
bool is_background_thread();

int usable_cores();

}  // namespace instep::os
