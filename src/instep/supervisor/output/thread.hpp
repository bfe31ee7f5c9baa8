// Starts a thread that takes no signals, so that they all reach the supervisor's event loop.
#pragma once

#include <pthread.h>

#include <csignal>
#include <thread>
#include <utility>

namespace instep::supervisor::output {

template <typename Body>
std::thread start_thread(Body body) {
  // The thread inherits the mask. Setting it from inside would leave a gap.
  struct Blocked {
    sigset_t before{};
    Blocked() {
      sigset_t all;
      sigfillset(&all);
      pthread_sigmask(SIG_SETMASK, &all, &before);
    }
    Blocked(const Blocked&) = delete;
    Blocked& operator=(const Blocked&) = delete;
    ~Blocked() { pthread_sigmask(SIG_SETMASK, &before, nullptr); }
  } const blocked;
  return std::thread(std::move(body));
}

}  // namespace instep::supervisor::output
