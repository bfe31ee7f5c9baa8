#include "instep/supervisor/keeper.hpp"

#include <poll.h>
#include <sys/prctl.h>
#include <sys/signalfd.h>
#include <sys/wait.h>

#include <array>
#include <csignal>

#include "instep/os/process.hpp"
#include "instep/os/procfs.hpp"
#include "instep/os/socket.hpp"
#include "instep/supervisor/stopper.hpp"

namespace instep::supervisor {
namespace {

// For a kernel without pidfds.
constexpr int kMillisecondsBetweenLooksAtOwner = 500;

bool suspends(int signal) { return signal == SIGTSTP || signal == SIGTTIN || signal == SIGTTOU; }

os::Descriptor take_over(std::vector<int> wanted) {
  wanted.insert(wanted.end(), {SIGTSTP, SIGTTIN, SIGTTOU});
  sigset_t signals;
  sigemptyset(&signals);
  for (const int signal : wanted) {
    // What the caller ignores, as nohup does, stays ignored.
    if (struct sigaction action{}; sigaction(signal, nullptr, &action) == 0 && action.sa_handler != SIG_IGN) {
      sigaddset(&signals, signal);
    }
  }
  std::signal(SIGCHLD, SIG_DFL);
  sigaddset(&signals, SIGCHLD);
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
  return os::Descriptor(os::checked(signalfd(-1, &signals, SFD_CLOEXEC | SFD_NONBLOCK), "open a signalfd"));
}

// Orphans then come to us, and can be found and ended.
void become_subreaper() { os::checked(prctl(PR_SET_CHILD_SUBREAPER, 1), "become a subreaper"); }

// Returns at once where no shell could resume us, since the kernel then drops the signal.
void stop_self(int signal) {
  sigset_t only;
  sigemptyset(&only);
  sigaddset(&only, signal);
  raise(signal);
  pthread_sigmask(SIG_UNBLOCK, &only, nullptr);
  pthread_sigmask(SIG_BLOCK, &only, nullptr);
}

}  // namespace

Keeper::Keeper(const std::vector<int>& signals)
    : signals_(take_over(signals)), strangers_(os::descendants_of(getpid())), group_(getpgrp()) {
  std::tie(keepers_end_, supervisors_end_) = os::socket_pair();
  os::make_nonblocking(keepers_end_);
  os::make_nonblocking(supervisors_end_);
  become_subreaper();
}

int Keeper::keep(pid_t supervisor, pid_t owner) {
  supervisors_end_.close();
  const os::Descriptor owners_handle = owner == 0 ? os::Descriptor() : os::open_process(owner);
  std::optional<int> result;
  while (!result && (owner == 0 || getppid() == owner)) {
    std::array<pollfd, 2> descriptors{{{signals_.get(), POLLIN, 0}, {owners_handle.get(), POLLIN, 0}}};
    poll(descriptors.data(), descriptors.size(),
         owner != 0 && !owners_handle ? kMillisecondsBetweenLooksAtOwner : -1);
    for (const Signal& signal : read_own_signals()) {
      if (suspends(signal.number)) {
        suspend(signal);
      } else {
        os::send_packet(keepers_end_,
                        {static_cast<char>(signal.number), static_cast<char>(signal.from_terminal)});
      }
    }
    int status = 0;
    for (pid_t pid = 0; (pid = waitpid(-1, &status, WNOHANG)) > 0;) {
      result = pid == supervisor ? status : result;
    }
  }
  kill_descendants(strangers_);
  return result.value_or(0);
}

void Keeper::suspend(const Signal& signal) {
  std::vector<std::pair<pid_t, os::Descriptor>> suspended;
  for (const pid_t pid : os::descendants_of(getpid(), strangers_)) {
    const os::Descriptor& handle = suspended.emplace_back(pid, os::open_process(pid)).second;
    // Those in our process group have had the terminal's signal, and may have handlers for it.
    if (const bool ours = getpgid(pid) == group_; !ours || !signal.from_terminal) {
      os::send_signal(pid, handle, ours ? signal.number : SIGSTOP);
    }
  }
  // A session's leader has no shell above it to resume it.
  if (getsid(0) != getpid()) {
    stop_self(signal.number);
  }
  // The supervisor is last, so that it sees no rank standing still.
  for (auto entry = suspended.rbegin(); entry != suspended.rend(); ++entry) {
    os::send_signal(entry->first, entry->second, SIGCONT);
  }
}

void Keeper::become_supervisor() {
  keepers_end_.close();
  become_subreaper();
  // A suspended supervisor must wake to clean up.
  prctl(PR_SET_PDEATHSIG, SIGCONT);
  // So that a SIGKILL for the whole group leaves one of us. A group outside our pid namespace reads as 0,
  // and a watched command could not join it again.
  if (group_ != 0) {
    setpgid(0, 0);
  }
}

std::vector<Signal> Keeper::take_signals() {
  std::vector<Signal> signals = read_own_signals();
  std::erase_if(signals, [](const Signal& signal) { return suspends(signal.number); });
  while (const auto packet = gone() ? std::nullopt : os::receive_packet(supervisors_end_)) {
    if (packet->bytes.empty()) {
      supervisors_end_.close();
    } else {
      signals.push_back(
          {.number = packet->bytes[0], .from_terminal = packet->bytes[1] != 0, .from_keeper = true});
    }
  }
  return signals;
}

std::vector<Signal> Keeper::read_own_signals() {
  std::vector<Signal> signals;
  for (signalfd_siginfo info{}; read(signals_.get(), &info, sizeof(info)) == sizeof(info);) {
    if (info.ssi_signo != SIGCHLD) {
      signals.push_back(
          {.number = static_cast<int>(info.ssi_signo), .from_terminal = info.ssi_code == SI_KERNEL});
    }
  }
  return signals;
}

}  // namespace instep::supervisor
