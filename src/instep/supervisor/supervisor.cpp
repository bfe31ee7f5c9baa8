#include "instep/supervisor/supervisor.hpp"

#include <sys/eventfd.h>
#include <sys/wait.h>

#include <csignal>

#include "instep/os/procfs.hpp"
#include "instep/supervisor/warm_parent.hpp"

namespace instep::supervisor {
namespace {

constexpr std::chrono::milliseconds kTurn{50};
constexpr std::chrono::milliseconds kShortTurn{5};
constexpr std::chrono::milliseconds kLongestTurn{500};
// It has had a head start on cold ranks, so one that takes this much longer is stuck.
constexpr std::chrono::seconds kTimeToWarmUp{60};
constexpr int kMaxFaults = 100;

}  // namespace

Supervisor::Supervisor(Settings settings, Keeper& keeper)
    : settings_(std::move(settings)),
      keeper_(keeper),
      warm_(settings_.warm_parent.get()),
      relay_(STDOUT_FILENO, STDERR_FILENO),
      strangers_(os::descendants_of(getpid())),
      doorbell_(os::checked(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), "open an eventfd")) {
  // Each rank and each group costs descriptors.
  os::raise_file_limit();
  thread_ = std::thread([this] { run(); });
}

Supervisor::~Supervisor() { finish(); }

void Supervisor::alert(os::Program program, os::Duration limit) {
  alerts_.request(std::move(program), limit);
  eventfd_write(doorbell_.get(), 1);
}

void Supervisor::finish() {
  if (thread_.joinable()) {
    finish_requested_ = true;
    eventfd_write(doorbell_.get(), 1);
    thread_.join();
    relay_.finish();
  }
}

void Supervisor::run() {
  guarded(settings_.hosts ? &Supervisor::join_hosts : &Supervisor::prepare_attempt);
  while (true) {
    // Read first, so that no alert from before the request is missed.
    const bool finish = finish_requested_;
    alerts_.tend(now_);
    if (finish && ended_ && alerts_.running().empty()) {
      return;
    }
    if (finish && !ended_ && attempt_) {
      attempt_->stop_soon(now_);
    }
    guarded(&Supervisor::turn);
  }
}

void Supervisor::guarded(void (Supervisor::*step)()) {
  try {
    (this->*step)();
  } catch (const std::exception& error) {
    if (++faults_ == 1) {
      events_.push({.text = error.what()});
    }
    if (!attempt_ || faults_ >= kMaxFaults) {
      end(1);  // the ranks die with this thread
    } else {
      attempt_->stop_soon(now_);
    }
  }
}

void Supervisor::turn() {
  wait();
  for (const Signal& signal : keeper_.take_signals()) {
    on_signal(signal);
  }
  reap();
  if (keeper_.gone()) {
    attempt_.reset();  // so that no janitor waits for our answer
    kill_descendants({});
    alerts_.expire_all();
    end(128 + SIGKILL);
  }
  if (ended_) {
    return;
  }
  survey(false);
  if (envoy_) {
    turn_among_hosts();
  } else if (!attempt_) {
    launch_when_ready();
  } else if (attempt_->advance(now_, other_children())) {
    conclude_attempt();
  } else if (warm_ != nullptr && !warm_->started() && forecast(std::nullopt).restart) {
    warm_->start();
  }
}

void Supervisor::wait() {
  const bool warming = !attempt_ && !ended_ && warm_ != nullptr && (running_ || !envoy_);
  std::vector<pollfd> descriptors{{doorbell_.get(), POLLIN, 0},
                                  {warming ? warm_->descriptor() : -1, POLLIN, 0}};
  for (const int descriptor : keeper_.descriptors()) {
    descriptors.push_back({descriptor, POLLIN, 0});
  }
  if (envoy_ && !ended_) {
    descriptors.push_back(envoy_->interest());
  }
  const std::size_t own = descriptors.size();
  if (attempt_) {
    attempt_->registry().watch(descriptors);
  }
  auto turn = !ended_ && (running_ || !envoy_) && attempt_ && attempt_->restart_is_due() ? kShortTurn : kTurn;
  if (envoy_ && !ended_ && envoy_->next_round() < now_ + turn) {
    turn = std::chrono::ceil<std::chrono::milliseconds>(std::max(envoy_->next_round(), now_) - now_);
  }
  poll(descriptors.data(), descriptors.size(), static_cast<int>(turn.count()));
  const os::Time real_now = os::Clock::now();
  now_ += std::min<os::Duration>(real_now - std::exchange(last_turn_, real_now), kLongestTurn);
  if (eventfd_t rings = 0; descriptors[0].revents != 0) {
    eventfd_read(doorbell_.get(), &rings);
  }
  if (attempt_) {
    attempt_->registry().serve(std::span(descriptors).subspan(own), now_);
    look_out();
  }
}

void Supervisor::on_signal(const Signal& signal) {
  // One signal that was sent to all processes comes twice: from the keeper, and to this process.
  const bool repeated = stop_signal_ && stop_signal_->from_keeper == signal.from_keeper;
  if ((ended_ && (repeated || !stop_signal_)) || (repeated && signal.number == SIGINT)) {
    alerts_.expire_all();
    impatient_ = true;
    if (attempt_) {
      attempt_->kill_now();
    }
  } else if (settings_.watch && attempt_) {
    signalled_until_ =
        signal.number == SIGTERM ? os::kNever : std::max(signalled_until_, now_ + settings_.shutdown_timeout);
    attempt_->pass_on(signal, now_);
  } else if (!stop_signal_) {
    stop_signal_ = signal;
    // A scheduler signals all hosts, and another's word of it may have come first.
    if (!(envoy_ && running_ && attempt_ && attempt_->was_stopped()) || signal.number == SIGINT) {
      events_.push({.text = os::signal_name(signal.number) + ": stopping the ranks" +
                            (signal.number == SIGINT ? "; press Ctrl-C again to kill them" : "")});
    }
    if (attempt_) {
      attempt_->stop(signal.number, settings_.shutdown_timeout, now_);
    }
  }
}

void Supervisor::reap() {
  int status = 0;
  for (pid_t pid = 0; (pid = waitpid(-1, &status, WNOHANG)) > 0;) {
    std::erase(strangers_, pid);
    alerts_.child_ended(pid, status);
    if (warm_ != nullptr && pid == warm_->pid()) {
      warm_->note_ending();
    } else if (attempt_) {
      attempt_->child_ended(pid, status, now_);
    }
  }
}

void Supervisor::prepare_attempt() {
  attempt_.reset();
  start_cold_at_ = now_ + kTimeToWarmUp;
  // The question of a launch that was called off is still open.
  if (warm_ != nullptr && !std::exchange(warm_asked_, true)) {
    warm_->ask();
  }
  launch_when_ready();
}

void Supervisor::launch_when_ready() {
  using Readiness = WarmParent::Readiness;
  if (stop_signal_ || finish_requested_) {
    if (warm_ != nullptr) {
      warm_->dismiss();  // its answer would be taken for the next question's
    }
    running_ = false;
    if (!envoy_) {
      end(1);
    }
    return;
  }
  if (warm_ != nullptr && now_ >= start_cold_at_) {
    warm_->dismiss("the warm parent is not ready after " + std::to_string(kTimeToWarmUp.count()) + " s");
  }
  const Readiness readiness = warm_ == nullptr ? Readiness::unusable : warm_->readiness();
  if (readiness == Readiness::unknown) {
    return;
  }
  warm_asked_ = false;
  relay_.divert_errors(false);
  attempt_.emplace(settings_, placement_ ? &*placement_ : nullptr, events_, relay_, vault_,
                   [this](auto verdict) { return forecast(verdict); });
  attempt_->launch(attempt_number_, readiness == Readiness::ready ? warm_ : nullptr, keeper_.group());
  if (const std::string reason = warm_ == nullptr ? "" : warm_->take_reason(); !reason.empty()) {
    events_.push({.text = "ranks start cold: " + reason});
  }
  events_.push({.kind = Event::Kind::launched,
                .text = readiness == Readiness::ready ? "warm" : "cold",
                .number = attempt_number_,
                .details = attempt_->launched()});
}

void Supervisor::conclude_attempt() {
  survey(true);
  const int status = std::max(attempt_->status(), faults_ > 0 ? 1 : 0);
  const std::optional<judge::Kind> verdict = attempt_->verdict();
  const RestartDecision next = status == 0 ? RestartDecision{} : forecast(verdict);
  if (next.restart) {
    events_.push({.kind = Event::Kind::restarting, .text = next.reason, .number = ++attempt_number_});
    ++restarts_;
    vault_.next_attempt();
    prepare_attempt();
    return;
  }
  if (!verdict && !next.reason.empty()) {
    events_.push({.text = next.reason});
  }
  end(status, verdict.has_value());
}

void Supervisor::end(int status, bool in_verdict) {
  if (!std::exchange(ended_, true)) {
    if (in_verdict && !settings_.watch && vault_.advised && vault_.lacks_steps()) {
      events_.push({.text = "no rank could give its state after all, so the last steps are not saved"});
    }
    events_.push({.kind = Event::Kind::ended,
                  .text = in_verdict ? "verdict" : "",
                  .number = stop_signal_ ? 128 + stop_signal_->number : status});
  }
}

RestartDecision Supervisor::forecast(std::optional<judge::Kind> verdict, bool refused) const {
  const bool signalled = stop_signal_ || now_ < signalled_until_ || finish_requested_ || faults_ > 0;
  // Under `watch` the ranks are not ours to restart.
  const bool has_job = vault_.has_job() && !settings_.watch;
  return decide_restart({.limit = settings_.max_restarts, .observe = settings_.observe},
                        {.verdict = verdict,
                         .restarts = restarts_,
                         .signalled = signalled,
                         .failures_without_progress =
                             has_job ? std::optional(vault_.failures_without_progress()) : std::nullopt,
                         .refused = refused || (attempt_ && attempt_->refused())});
}

std::vector<pid_t> Supervisor::other_children() const {
  std::vector<pid_t> others = alerts_.running();
  others.insert(others.end(), strangers_.begin(), strangers_.end());
  if (warm_ != nullptr) {
    others.push_back(warm_->pid());
  }
  if (envoy_) {
    std::ranges::copy(envoy_->children(), std::back_inserter(others));
  }
  return others;
}

}  // namespace instep::supervisor
