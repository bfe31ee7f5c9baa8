#include "instep/os/process.hpp"

#include <fcntl.h>
#include <sched.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#include <array>
#include <csignal>
#include <cstdint>
#include <cstring>

#include "instep/os/procfs.hpp"

namespace instep::os {
namespace {

thread_local bool background_thread = false;
std::optional<rlimit> users_file_limit;

std::vector<char*> pointers_to(const std::vector<std::string>& strings) {
  std::vector<char*> pointers;
  pointers.reserve(strings.size() + 1);
  for (const std::string& text : strings) {
    pointers.push_back(const_cast<char*>(text.c_str()));
  }
  pointers.push_back(nullptr);
  return pointers;
}

void die_with(pid_t parent) {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  if (getppid() != parent) {
    _exit(1);
  }
}

// Runs between fork and exec in a process with threads, so it makes only system calls.
void prepare_child(const Program& program, pid_t parent) {
  die_with(parent);
  if (program.own_session) {
    setsid();
  } else if (program.group != 0) {
    setpgid(0, program.group);
  }
  if (program.expendable) {
    const Descriptor score(open("/proc/self/oom_score_adj", O_WRONLY | O_CLOEXEC));
    [[maybe_unused]] const ssize_t best_effort = write(score.get(), "1000", 4);
  }
  int stream = STDIN_FILENO;
  for (const int source : {program.in, program.out, program.err}) {
    if (source >= 0) {
      dup2(source, stream);
      fcntl(stream, F_SETFD, 0);
    }
    ++stream;
  }
  if (users_file_limit) {
    setrlimit(RLIMIT_NOFILE, &*users_file_limit);
  }
  // Python ignores these two, and an ignored signal would outlive exec.
  std::signal(SIGPIPE, SIG_DFL);
  std::signal(SIGXFSZ, SIG_DFL);
  sigset_t none;
  sigemptyset(&none);
  pthread_sigmask(SIG_SETMASK, &none, nullptr);
}

}  // namespace

pid_t start(const Program& program) {
  const std::vector<char*> argv = pointers_to(program.argv);
  const std::vector<char*> environment = pointers_to(program.environment);
  std::array<int, 2> ends{};
  checked(pipe2(ends.data(), O_CLOEXEC), "open a pipe");
  const Descriptor failure(ends[0]);
  Descriptor report(ends[1]);

  const pid_t parent = getpid();
  const pid_t child = checked(fork(), "start a process");
  if (child == 0) {
    prepare_child(program, parent);
    execvpe(argv[0], argv.data(), environment.data());
    const int error = errno;
    _exit(write(report.get(), &error, sizeof(error)) < 0 ? 126 : 127);
  }
  report.close();
  int error = 0;
  if (read(failure.get(), &error, sizeof(error)) == sizeof(error)) {
    waitpid(child, nullptr, 0);
    throw std::system_error(error, std::generic_category(), "cannot run " + program.argv[0]);
  }
  return child;
}

// The process in between borrows our memory. A second real fork would copy and free torch's page tables
// again.
bool fork_for(pid_t subreaper) {
  const pid_t between = checked(vfork(), "start a process");  // NOLINT(*vfork)
  if (between != 0) {
    int status = 0;
    while (waitpid(between, &status, 0) < 0 && errno == EINTR) {
    }
    if (status != 0) {
      throw std::system_error(WEXITSTATUS(status), std::generic_category(), "fork");
    }
    return false;
  }
  const pid_t first_parent = getpid();  // NOLINT(*Vfork)
  if (const pid_t child = fork(); child != 0) {
    _exit(child < 0 ? errno : 0);
  }
  while (getppid() == first_parent) {
    sched_yield();
  }
  die_with(subreaper);
  setsid();
  return true;
}

void raise_file_limit() {
  if (rlimit files{}; !users_file_limit && getrlimit(RLIMIT_NOFILE, &files) == 0) {
    users_file_limit = files;
    files.rlim_cur = files.rlim_max;
    setrlimit(RLIMIT_NOFILE, &files);
  }
}

Descriptor open_process(pid_t pid) { return Descriptor(static_cast<int>(syscall(SYS_pidfd_open, pid, 0))); }

void send_signal(pid_t pid, const Descriptor& handle, int signal) {
  if (handle) {
    syscall(SYS_pidfd_send_signal, handle.get(), signal, nullptr, 0);
  } else {
    kill(pid, signal);
  }
}

void signal_main_thread(pid_t pid, int signal) { syscall(SYS_tgkill, pid, pid, signal); }

std::optional<int> status_of_ended(pid_t pid, const Descriptor& handle) {
  if (const auto stat = read_stat(pid); stat && stat->state == 'Z') {
    return stat->exit_status;
  }
  // Since Linux 6.15 a pidfd keeps the status after the parent has taken it. Older headers lack the names.
  struct {
    std::uint64_t mask = 1U << 3U;  // PIDFD_INFO_EXIT
    std::array<std::uint32_t, 13> other_fields{};
    std::int32_t exit_status = 0;
  } info;
  static_assert(sizeof(info) == 64);
  const std::uint64_t wanted = info.mask;
  if (ioctl(handle.get(), _IOWR(0xFF, 11, decltype(info)), &info) == 0 && (info.mask & wanted) != 0) {
    return info.exit_status;
  }
  return std::nullopt;
}

std::string signal_name(int signal) {
  static constexpr auto kNames = std::to_array<const char*>(
      {"HUP",  "INT",  "QUIT", "ILL",    "TRAP",   "ABRT",  "BUS",  "FPE",  "KILL", "USR1", "SEGV",
       "USR2", "PIPE", "ALRM", "TERM",   "STKFLT", "CHLD",  "CONT", "STOP", "TSTP", "TTIN", "TTOU",
       "URG",  "XCPU", "XFSZ", "VTALRM", "PROF",   "WINCH", "IO",   "PWR",  "SYS"});
  return signal >= 1 && signal <= std::ssize(kNames) ? std::string("SIG") + kNames[signal - 1]
                                                     : "signal " + std::to_string(signal);
}

bool is_background_thread() { return background_thread; }

void become_background_thread() {
  background_thread = true;
  pthread_setname_np(pthread_self(), "instep");
  sigset_t signals;
  sigfillset(&signals);
  for (const int fault : {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGABRT}) {
    sigdelset(&signals, fault);
  }
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
}

int usable_cores() {
  cpu_set_t cores;
  return sched_getaffinity(0, sizeof(cores), &cores) == 0 ? CPU_COUNT(&cores)
                                                          : static_cast<int>(sysconf(_SC_NPROCESSORS_ONLN));
}

}  // namespace instep::os
