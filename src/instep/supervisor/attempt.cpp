#include "instep/supervisor/attempt.hpp"

#include <csignal>

#include "instep/os/procfs.hpp"
#include "instep/supervisor/warm_parent.hpp"

namespace instep::supervisor {
namespace {

constexpr std::chrono::milliseconds kTimeToTerminate{500};
constexpr std::chrono::seconds kLeftoverIdleTime{1};
// A process that outlasts SIGKILL by this long is stuck in the kernel.
constexpr std::chrono::seconds kTimeToDie{10};

void fill_in(std::string& text, int attempt) {
  if (const auto mark = text.find('\0'); mark != std::string::npos) {
    text.replace(mark, 1, std::to_string(attempt));
  }
}

Command for_attempt(Command command, int attempt, const std::string& socket_name) {
  command.set(journal::kSupervisorVariable, socket_name);
  for (std::string& variable : command.environment) {
    fill_in(variable, attempt);
  }
  for (OutputRoute* route : {&command.out, &command.err}) {
    fill_in(route->log_file, attempt);
    fill_in(route->filtered_file, attempt);
  }
  return command;
}

int status_of(const judge::Ending& ending) {
  return ending.signal ? 128 + *ending.signal : ending.status.value_or(1);
}

bool ended(const std::shared_ptr<Process>& process) { return process->facts.ending.has_value(); }

bool failed(const std::shared_ptr<Process>& process) {
  return process->facts.ending && status_of(*process->facts.ending) != 0;
}

bool killed(const std::shared_ptr<Process>& process) {
  return process->facts.ending && process->facts.ending->signal;
}

// It has run its `finally` blocks and exit handlers, or has no group whose failure would make it run them.
// Python's own shutdown takes longer than a restart.
bool needs_no_more_time(const std::shared_ptr<Process>& process) {
  const judge::RankFacts& facts = process->facts;
  const bool joining =
      !facts.threads.empty() &&
      std::ranges::count(facts.threads[0].stack, "init_process_group", &journal::Frame::function) > 0;
  return facts.ending || facts.exiting || (!facts.raised && (joining || !process->has_joined()));
}

}  // namespace

Attempt::Attempt(const Settings& settings, const Placement* placement, EventQueue& events, Relay& relay,
                 Vault& vault, Forecast own_forecast)
    : settings_(settings),
      events_(events),
      relay_(relay),
      forecast_(std::move(own_forecast)),
      registry_(settings, placement, events, vault),
      court_(settings, registry_, events,
             [this](judge::Kind kind) {
               // Said first, so that the verdict stays the last word.
               const RestartDecision next = forecast(kind);
               if (!next.restart && !next.reason.empty()) {
                 events_.push({.text = next.reason});
               }
               return next.restart;
             }),
      alone_(placement == nullptr) {}

RestartDecision Attempt::forecast(std::optional<judge::Kind> verdict) const {
  return ruled_ ? *ruled_ : forecast_(verdict);
}

void Attempt::launch(int number, WarmParent* warm, pid_t group) {
  const auto start = [warm](const os::Program& program) {
    const auto forked = warm == nullptr ? std::nullopt : warm->fork(program);
    return forked ? *forked : os::start(program);
  };
  for (const Command& pattern : settings_.commands) {
    Command command = for_attempt(pattern, number, registry_.socket_name());
    auto rank = static_cast<Rank>(registry_.launched.size());
    if (const Placement* placement = registry_.placement) {
      placement->apply(command, rank);
      rank += placement->here().first;
    }
    os::Program program{.argv = command.argv, .environment = command.environment, .expendable = true};
    if (settings_.watch) {
      program.group = group;
      registry_.add_launched(os::start(program), std::nullopt);
      continue;
    }
    const os::Descriptor out = relay_.open(Stream::out, command.out);
    const os::Descriptor err = relay_.open(Stream::err, command.err);
    program.out = out.get();
    program.err = err.get();
    program.own_session = true;
    registry_.add_launched(start(program), rank);
  }
  // Each attempt has a store of its own, so that no rank finds the address of a dead one. Its socket
  // listens already.
  if (settings_.store && !settings_.hosts) {
    store_ = start(*settings_.store);
  }
}

std::vector<RankDetail> Attempt::launched() const {
  std::vector<RankDetail> all;
  all.reserve(registry_.launched.size());
  for (const auto& process : registry_.launched) {
    all.push_back({.rank = process->launched_as.value_or(0), .pid = process->facts.pid});
  }
  return all;
}

void Attempt::child_ended(pid_t pid, int wait_status, os::Time now) {
  registry_.child_ended(pid, wait_status, now);
  if (pid == store_ && std::exchange(store_, 0) != 0 && !stopping_) {
    events_.push({.text = "the ranks' store has ended; they cannot make any further group"});
  }
}

bool Attempt::advance(os::Time now, std::span<const pid_t> others) {
  registry_.jobs.tend(now);
  const bool pending = hold_court(now);
  call_for_last_hand_over(now);
  stopper_.advance(now);
  if (stopping_ && !give_up_at_) {
    give_up_at_ = now + settings_.shutdown_timeout + kTimeToDie;
  }
  const bool given_up = give_up_at_ && now >= *give_up_at_;
  if (!given_up && (pending || !std::ranges::all_of(registry_.launched, ended))) {
    return false;
  }
  return clear_up(now, os::descendants_of(getpid(), others), given_up);
}

bool Attempt::restart_is_due() const {
  return !settings_.watch && (verdict() || has_failed_rank()) && !settings_.observe &&
         forecast(verdict()).restart;
}

bool Attempt::hold_court(os::Time now) {
  // A death by a signal is no echo of another fault, so waiting for more evidence only delays the restart.
  const Court::Outcome outcome =
      court_.sit(now, restart_is_due() && std::ranges::any_of(registry_.launched, killed));
  carry_out(outcome, now);
  return outcome.pending;
}

void Attempt::carry_out(const Court::Outcome& outcome, os::Time now) {
  if (outcome.regrouped) {
    ruled_.reset();
  }
  if (outcome.verdict != outcome.regrouped && !settings_.observe) {
    relay_.divert_errors(outcome.verdict);
  }
  if (settings_.observe) {
    // Even a supervisor that only observes ends the job when a rank fails, as torchrun does.
    if (alone_ && !outcome.pending && has_failed_rank()) {
      stop(SIGTERM, settings_.shutdown_timeout, now);
    }
  } else if (outcome.stop_job ||
             (verdict() && restart_is_due() && std::ranges::all_of(registry_.launched, needs_no_more_time))) {
    stop_soon(now);
  }
  for (const pid_t pid : outcome.stop) {
    std::vector<pid_t> tree = os::descendants_of(pid);
    tree.push_back(pid);
    stopper_.stop(tree, SIGTERM, now + kTimeToTerminate, now + settings_.shutdown_timeout);
  }
}

bool Attempt::has_failed_rank() const { return std::ranges::any_of(registry_.launched, failed); }

void Attempt::rule(cluster::Ruling ruling, os::Time now) {
  ruled_ = {ruling.outlook.restart, ruling.outlook.reason};
  carry_out(court_.enter(std::move(ruling), now), now);
}

void Attempt::wind_up(os::Time now) {
  settings_.observe ? stop(SIGTERM, settings_.shutdown_timeout, now) : court_.wind_up(now);
}

void Attempt::go_on_alone(os::Time now) {
  alone_ = true;
  court_.wind_up(now);
}

void Attempt::ask_for_pause() {
  for (const auto& [pid, process] : registry_.alive) {
    if (process->journal) {
      process->journal->ask_for_pause();
    }
  }
}

// A Job that has had a signal saves at its next resume point. If that is long in coming, a donor saves
// instead.
void Attempt::call_for_last_hand_over(os::Time now) {
  if (now < last_hand_over_at_) {
    return;
  }
  last_hand_over_at_ = os::kNever;
  for (const auto& world : registry_.worlds) {
    if (registry_.jobs.begin_hand_over(world->processes(), false, now)) {
      world->break_groups();
    }
  }
}

bool Attempt::refused() const {
  return std::ranges::any_of(registry_.launched, [](const auto& rank) {
    const auto& raised = rank->facts.raised;
    return raised && raised->type == "Refused" && raised->cause != journal::Raised::Cause::echo;
  });
}

// Ends whatever the ranks have left behind.
bool Attempt::clear_up(os::Time now, const std::vector<pid_t>& left, bool given_up) {
  court_.dismiss();
  if (!stopping_ && status() == 0 && let_finish(left, now)) {
    return false;
  }
  stopping_ = true;
  stopper_.stop(left, SIGTERM, now + kTimeToTerminate, now + settings_.shutdown_timeout);
  if (given_up && !left.empty()) {
    events_.push({.text = "process " + std::to_string(left[0]) +
                          " does not end, even after SIGKILL; a device or a network disk may hold it"});
  }
  return given_up || left.empty();
}

// After a success, a child such as an upload may finish what it is doing.
bool Attempt::let_finish(const std::vector<pid_t>& left, os::Time now) {
  std::vector<pid_t> users;
  std::ranges::copy_if(left, std::back_inserter(users),
                       [&](pid_t pid) { return pid != store_ && !is_janitor(pid); });
  if (users.empty()) {
    return false;
  }
  const os::Usage usage = os::usage_of(users);
  if (!leftovers_ || leftovers_->usage != usage) {
    leftovers_ = {leftovers_ ? leftovers_->since : now, now, usage};
  }
  if (now - leftovers_->active_at < kLeftoverIdleTime &&
      now - leftovers_->since < settings_.shutdown_timeout) {
    return true;
  }
  events_.push({.text = "the job has finished; ending " + std::to_string(users.size()) +
                        " of its processes that still run, such as pid " + std::to_string(users[0])});
  return false;
}

// Each rank gets the signal with its process group, as under torchrun. The store serves until they are gone.
void Attempt::stop(int signal, os::Duration grace, os::Time now) {
  if (std::exchange(stopping_, true)) {
    return;
  }
  was_stopped_ = true;
  court_.dismiss();
  registry_.interrupted = signal == SIGINT;
  last_hand_over_at_ = grace > kTimeToTerminate && !settings_.observe ? now + grace / 3 : os::kNever;
  std::vector<pid_t> pids = os::descendants_of(getpid());
  std::erase_if(pids, [&](pid_t pid) {
    return std::ranges::none_of(registry_.launched, [&](const auto& rank) {
      return rank->facts.pid == pid || rank->facts.pid == getpgid(pid);
    });
  });
  stopper_.stop(pids, signal, now + grace, now + settings_.shutdown_timeout);
}

void Attempt::stop_soon(os::Time now) { stop(SIGTERM, kTimeToTerminate, now); }

void Attempt::pass_on(const Signal& signal, os::Time now) {
  court_.excuse_endings(now + settings_.shutdown_timeout);
  if (registry_.launched.empty() || ended(registry_.launched[0])) {
    return;
  }
  const Process& command = *registry_.launched[0];
  if (signal.number == SIGTERM) {
    stopper_.stop(std::array{command.facts.pid}, SIGTERM, now + settings_.shutdown_timeout, now);
  } else if (!signal.from_terminal || (signal.number == SIGHUP && getsid(0) == getppid())) {
    // The command shares our terminal, and has had its signals. But only a session's leader hears a hang-up.
    os::send_signal(command.facts.pid, command.handle, signal.number);
  }
}

int Attempt::status() const {
  int status = verdict() && !settings_.observe ? 1 : 0;
  for (const auto& process : registry_.launched) {
    if (const int own = process->facts.ending ? status_of(*process->facts.ending) : 1; own != 0) {
      status = settings_.watch ? own : 1;
    }
  }
  return status;
}

}  // namespace instep::supervisor
