#include "instep/rank/crash.hpp"

#include <array>
#include <csignal>

namespace instep::rank {
namespace {

std::atomic<journal::Writer*> crash_writer = nullptr;
std::array<struct sigaction, NSIG> previous_actions;

void on_fatal_signal(int signal, siginfo_t* info, void* /*context*/) {
  if (journal::Writer* writer = crash_writer.load()) {
    writer->announce_crash();
  }
  sigaction(signal, &previous_actions[signal], nullptr);
  // A fault happens again on return, with its true address. A signal that was sent does not.
  if (info->si_code <= 0) {
    raise(signal);
  }
}

void install_handlers() {
  // A stack that has overflowed has no room for the handler.
  static std::array<char, 65536> spare_stack;
  if (stack_t current{}; sigaltstack(nullptr, &current) == 0 && (current.ss_flags & SS_DISABLE) != 0) {
    const stack_t spare{.ss_sp = spare_stack.data(), .ss_size = spare_stack.size()};
    sigaltstack(&spare, nullptr);
  }
  struct sigaction action {};
  action.sa_sigaction = on_fatal_signal;
  action.sa_flags = SA_SIGINFO | SA_ONSTACK;
  for (const int signal : {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGABRT}) {
    sigaction(signal, &action, &previous_actions[signal]);
  }
}

}  // namespace

void report_crashes_to(journal::Writer* writer) {
  crash_writer.store(writer);
  static std::once_flag installed;
  if (writer != nullptr) {
    std::call_once(installed, install_handlers);
  }
}

}  // namespace instep::rank
