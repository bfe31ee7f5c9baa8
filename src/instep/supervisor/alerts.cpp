#include "instep/supervisor/alerts.hpp"

#include <sys/wait.h>

#include <csignal>

namespace instep::supervisor {

void Alerts::request(os::Program program, os::Duration limit) {
  const std::lock_guard lock(mutex_);
  requested_.emplace_back(std::move(program), limit);
}

void Alerts::tend(os::Time now) {
  std::unique_lock lock(mutex_);
  const auto requested = std::exchange(requested_, {});
  lock.unlock();
  for (const auto& [program, limit] : requested) {
    try {
      deadlines_.emplace(os::start(program), now + limit);
    } catch (const std::exception& error) {
      relay_.say(std::string("instep: --on-verdict: ") + error.what() + "\n");
    }
  }
  std::erase_if(deadlines_, [&](const auto& alert) {
    if (now < alert.second) {
      return false;
    }
    kill(-alert.first, SIGKILL);
    relay_.say("instep: the command of --on-verdict did not finish in time, and was killed\n");
    return true;
  });
}

void Alerts::child_ended(pid_t pid, int wait_status) {
  if (deadlines_.erase(pid) != 0 && wait_status != 0) {
    const std::string how = WIFSIGNALED(wait_status)
                                ? "was killed by " + os::signal_name(WTERMSIG(wait_status))
                                : "failed with status " + std::to_string(WEXITSTATUS(wait_status));
    relay_.say("instep: the command of --on-verdict " + how + "\n");
  }
}

void Alerts::expire_all() {
  for (auto& [pid, deadline] : deadlines_) {
    deadline = os::Time::min();
  }
}

std::vector<pid_t> Alerts::running() const {
  std::vector<pid_t> pids;
  pids.reserve(deadlines_.size());
  for (const auto& [pid, deadline] : deadlines_) {
    pids.push_back(pid);
  }
  return pids;
}

}  // namespace instep::supervisor
