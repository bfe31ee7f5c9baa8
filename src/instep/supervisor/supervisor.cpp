#include "instep/supervisor/supervisor.hpp"

#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/signalfd.h>
#include <sys/wait.h>

#include "instep/os/procfs.hpp"

namespace instep::supervisor {
namespace {

constexpr std::chrono::milliseconds kTurn{50};
constexpr std::chrono::milliseconds kLongestTurn{500};
constexpr std::chrono::milliseconds kTimeToTerminate{500};
constexpr std::chrono::seconds kLeftoverIdleTime{1};
constexpr int kMaxFaults = 100;
// A process that outlasts SIGKILL by this long is stuck in the kernel.
constexpr std::chrono::seconds kTimeToDie{10};

os::Descriptor take_signals(const std::vector<int>& wanted) {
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

void set_variable(std::vector<std::string>& environment, const std::string& name, const std::string& value) {
  std::erase_if(environment, [&](const std::string& entry) { return entry.starts_with(name + "="); });
  environment.push_back(name + "=" + value);
}

int status_of(const judge::Ending& ending) {
  return ending.signal ? 128 + *ending.signal : ending.status.value_or(1);
}

}  // namespace

Supervisor::Supervisor(Settings settings)
    : settings_(std::move(settings)),
      signals_(take_signals(settings_.signals)),
      strangers_(os::descendants_of(getpid())),
      relay_(STDOUT_FILENO, STDERR_FILENO),
      registry_(settings_, events_),
      court_(settings_, registry_, events_) {
  // Orphans then come to us, and can be found and ended.
  os::checked(prctl(PR_SET_CHILD_SUBREAPER, 1), "become a subreaper");
  thread_ = std::thread([this] { run(); });
}

Supervisor::~Supervisor() { finish(); }

void Supervisor::alert(os::Program program, os::Duration limit) {
  const std::lock_guard lock(inbox_mutex_);
  requested_alerts_.push_back({std::move(program), limit});
  registry_.wake();
}

void Supervisor::finish() {
  if (thread_.joinable()) {
    {
      const std::lock_guard lock(inbox_mutex_);
      finish_requested_ = true;
    }
    registry_.wake();
    thread_.join();
    relay_.finish();
  }
}

void Supervisor::run() {
  const auto attempt = [&](void (Supervisor::*step)()) {
    try {
      (this->*step)();
    } catch (const std::exception& error) {
      if (++faults_ == 1) {
        events_.push({.text = error.what()});
        stop_job(SIGTERM, kTimeToTerminate);
      } else if (faults_ == kMaxFaults && !std::exchange(ended_, true)) {
        // The ranks die with this thread.
        events_.push({.kind = Event::Kind::ended, .number = 1});
      }
    }
  };
  attempt(&Supervisor::launch);
  for (bool finish = false; !(finish && ended_ && alerts_.empty());) {
    {
      const std::lock_guard lock(inbox_mutex_);
      finish = finish_requested_;
    }
    if (finish && !ended_) {
      stop_job(SIGTERM, kTimeToTerminate);
    }
    tend_alerts();
    if (!(finish && ended_ && alerts_.empty())) {
      attempt(&Supervisor::turn);
    }
  }
}

void Supervisor::launch() {
  if (settings_.store) {
    store_ = os::start(*settings_.store);
  }
  for (Command& command : settings_.commands) {
    os::Program program{.argv = command.argv, .environment = command.environment};
    set_variable(program.environment, journal::kSupervisorVariable, registry_.socket_name());
    if (settings_.watch) {
      registry_.add_launched(os::start(program), std::nullopt);
      continue;
    }
    const os::Descriptor out = relay_.open(Stream::out, command.out);
    const os::Descriptor err = relay_.open(Stream::err, command.err);
    program.out = out.get();
    program.err = err.get();
    program.own_session = program.expendable = true;
    registry_.add_launched(os::start(program), static_cast<Rank>(registry_.launched.size()));
  }
  // Each rank and each group costs descriptors. The ranks, started by now, keep the limit that the user set.
  if (rlimit files{}; getrlimit(RLIMIT_NOFILE, &files) == 0) {
    files.rlim_cur = files.rlim_max;
    setrlimit(RLIMIT_NOFILE, &files);
  }
}

void Supervisor::turn() {
  std::vector<pollfd> descriptors{{signals_.get(), POLLIN, 0}};
  registry_.watch(descriptors);
  poll(descriptors.data(), descriptors.size(), static_cast<int>(kTurn.count()));
  const os::Time real_now = os::Clock::now();
  now_ += std::min<os::Duration>(real_now - std::exchange(last_turn_, real_now), kLongestTurn);

  registry_.serve(std::span(descriptors).subspan(1), now_);
  if (descriptors[0].revents != 0) {
    read_signals();
  }
  if (!ended_) {
    supervise();
  }
  stopper_.advance(now_);
}

void Supervisor::read_signals() {
  for (signalfd_siginfo info{}; read(signals_.get(), &info, sizeof(info)) == sizeof(info);) {
    if (info.ssi_signo != SIGCHLD) {
      on_signal(static_cast<int>(info.ssi_signo), info.ssi_code == SI_KERNEL);
    }
  }
  reap();
}

void Supervisor::on_signal(int signal, bool from_terminal) {
  const bool again = stop_signal_ != 0;
  if (ended_ || (again && signal == SIGINT && !settings_.watch)) {
    stopper_.kill_now();
    for (auto& [pid, alert] : alerts_) {
      alert.deadline = now_;
    }
    return;
  }
  if (!settings_.watch) {
    if (!again) {
      stop_signal_ = signal;
      events_.push({.text = os::signal_name(signal) + ": stopping the ranks" +
                            (signal == SIGINT ? "; press Ctrl-C again to kill them" : "")});
      stop_job(signal, settings_.shutdown_timeout);
    }
    return;
  }
  // The command decides what a signal means. It shares our terminal, and so gets the terminal's by itself.
  court_.excuse_endings(now_ + settings_.shutdown_timeout);
  if (registry_.launched.empty() || registry_.launched[0]->facts.ending) {
    return;
  }
  const Process& command = *registry_.launched[0];
  if (signal == SIGTERM) {
    stopper_.stop(std::array{command.facts.pid}, signal, now_ + settings_.shutdown_timeout, now_);
  } else if (!from_terminal) {
    os::send_signal(command.facts.pid, command.handle, signal);
  }
}

void Supervisor::reap() {
  int status = 0;
  for (pid_t pid = 0; (pid = waitpid(-1, &status, WNOHANG)) > 0;) {
    registry_.child_ended(pid, status, now_);
    if (alerts_.erase(pid) != 0 && status != 0) {
      const std::string how = WIFSIGNALED(status)
                                  ? "was killed by " + os::signal_name(WTERMSIG(status))
                                  : "failed with status " + std::to_string(WEXITSTATUS(status));
      relay_.say("instep: the command of --on-verdict " + how + "\n");
    }
    if (pid == store_ && std::exchange(store_, 0) != 0 && !stopping_) {
      events_.push({.text = "the ranks' store has ended; they cannot make any further group"});
    }
  }
}

void Supervisor::supervise() {
  const Court::Outcome outcome = court_.sit(now_);
  if (outcome.verdict != outcome.regrouped && !settings_.observe) {
    relay_.divert_errors(outcome.verdict);
  }
  const auto ended = [](const auto& process) { return process->facts.ending.has_value(); };
  const auto failed = [](const auto& process) {
    return process->facts.ending && status_of(*process->facts.ending) != 0;
  };
  // Even a supervisor that only observes ends the job when a rank fails, as torchrun does.
  const bool hopeless =
      settings_.observe && !outcome.pending && std::ranges::any_of(registry_.launched, failed);
  if (outcome.stop_job || hopeless) {
    stop_job(SIGTERM, hopeless ? settings_.shutdown_timeout : kTimeToTerminate);
  }
  for (const pid_t pid : outcome.stop) {
    std::vector<pid_t> tree = os::descendants_of(pid);
    tree.push_back(pid);
    stopper_.stop(tree, SIGTERM, now_ + kTimeToTerminate, now_ + settings_.shutdown_timeout);
  }
  if (stopping_ && !give_up_at_) {
    give_up_at_ = now_ + settings_.shutdown_timeout + kTimeToDie;
  }
  const bool given_up = give_up_at_ && now_ >= *give_up_at_;
  if (!given_up && (outcome.pending || !std::ranges::all_of(registry_.launched, ended))) {
    return;
  }
  // Whatever the ranks have left behind.
  court_.dismiss();
  const std::vector<pid_t> left = job_processes();
  if (!stopping_ && exit_status() == 0 && let_finish(left)) {
    return;
  }
  stopping_ = true;
  stopper_.stop(left, SIGTERM, now_ + kTimeToTerminate, now_ + settings_.shutdown_timeout);
  if (given_up && !left.empty()) {
    events_.push({.text = "process " + std::to_string(left[0]) +
                          " does not end, even after SIGKILL; a device or a network disk may hold it"});
  }
  if (given_up || left.empty()) {
    ended_ = true;
    events_.push(
        {.kind = Event::Kind::ended, .text = court_.convicted() ? "verdict" : "", .number = exit_status()});
  }
}

// After a success, a child such as an upload may finish what it is doing.
bool Supervisor::let_finish(std::vector<pid_t> left) {
  std::erase(left, store_);
  if (left.empty()) {
    return false;
  }
  const os::Usage usage = os::usage_of(left);
  if (!leftovers_ || leftovers_->usage != usage) {
    leftovers_ = {leftovers_ ? leftovers_->since : now_, now_, usage};
  }
  if (now_ - leftovers_->active_at < kLeftoverIdleTime &&
      now_ - leftovers_->since < settings_.shutdown_timeout) {
    return true;
  }
  events_.push({.text = "the job has finished; ending " + std::to_string(left.size()) +
                        " of its processes that still run, such as pid " + std::to_string(left[0])});
  return false;
}

// Each rank gets the signal with its process group, as under torchrun. The store serves until they are gone.
void Supervisor::stop_job(int signal, os::Duration grace) {
  if (std::exchange(stopping_, true)) {
    return;
  }
  court_.dismiss();
  std::vector<pid_t> pids = job_processes();
  std::erase_if(pids, [&](pid_t pid) {
    return std::ranges::none_of(registry_.launched, [&](const auto& rank) {
      return rank->facts.pid == pid || rank->facts.pid == getpgid(pid);
    });
  });
  stopper_.stop(pids, signal, now_ + grace, now_ + settings_.shutdown_timeout);
}

void Supervisor::tend_alerts() {
  std::unique_lock lock(inbox_mutex_);
  std::vector<Alert> requested = std::exchange(requested_alerts_, {});
  lock.unlock();
  for (Alert& alert : requested) {
    try {
      alert.deadline = now_ + alert.limit;
      const pid_t pid = os::start(alert.program);
      alerts_.emplace(pid, std::move(alert));
    } catch (const std::exception& error) {
      relay_.say(std::string("instep: --on-verdict: ") + error.what() + "\n");
    }
  }
  std::erase_if(alerts_, [&](const auto& alert) {
    if (now_ < alert.second.deadline) {
      return false;
    }
    kill(-alert.first, SIGKILL);
    relay_.say("instep: the command of --on-verdict did not finish in time, and was killed\n");
    return true;
  });
}

std::vector<pid_t> Supervisor::job_processes() const {
  std::vector<pid_t> except = strangers_;
  std::ranges::transform(alerts_, std::back_inserter(except), [](const auto& alert) { return alert.first; });
  return os::descendants_of(getpid(), except);
}

int Supervisor::exit_status() const {
  if (stop_signal_ != 0) {
    return 128 + stop_signal_;
  }
  int status = faults_ > 0 || (court_.convicted() && !settings_.observe) ? 1 : 0;
  for (const auto& process : registry_.launched) {
    if (const int own = process->facts.ending ? status_of(*process->facts.ending) : 1; own != 0) {
      status = settings_.watch ? own : 1;
    }
  }
  return status;
}

}  // namespace instep::supervisor
