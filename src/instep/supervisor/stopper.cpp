#include "instep/supervisor/stopper.hpp"

#include <sys/wait.h>

#include <algorithm>
#include <csignal>
#include <thread>

#include "instep/os/process.hpp"
#include "instep/os/procfs.hpp"

namespace instep::supervisor {
namespace {

constexpr std::uint64_t kSavingBytes = std::uint64_t{64} * 1024;
constexpr std::chrono::seconds kSavingGrace{2};
// torch's waits 2 s for a new client.
constexpr std::chrono::seconds kTimeToTidy{3};
constexpr std::chrono::seconds kTimeToDie{8};

}  // namespace

bool is_janitor(pid_t pid) {
  const std::string words = os::command_line_of(pid);
  return words.find("from multiprocessing.resource_tracker import main") != std::string::npos ||
         words.substr(0, words.find('\0')).ends_with("/torch_shm_manager");
}

void kill_descendants(std::span<const pid_t> except) {
  const os::Time began = os::Clock::now();
  for (os::Duration waited{}; waited < kTimeToDie; waited = os::Clock::now() - began) {
    while (waitpid(-1, nullptr, WNOHANG) > 0) {
    }
    const std::vector<pid_t> left = os::descendants_of(getpid(), except);
    if (left.empty()) {
      return;
    }
    for (const pid_t pid : left) {
      kill(pid, waited < kTimeToTidy && is_janitor(pid) ? SIGCONT : SIGKILL);
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
  }
}

void Stopper::stop(std::span<const pid_t> pids, int signal, os::Time kill_at, os::Time latest) {
  for (const pid_t pid : pids) {
    if (!targets_.contains(pid)) {
      const Target& target = targets_[pid] = {os::open_process(pid), kill_at, latest,
                                              os::read_traffic(pid).written, is_janitor(pid)};
      if (!target.janitor) {
        os::send_signal(pid, target.handle, signal);
      }
      // A stopped process would not see it.
      os::send_signal(pid, target.handle, SIGCONT);
    }
  }
}

void Stopper::kill_now() {
  for (auto& [pid, target] : targets_) {
    target.kill_at = target.latest = os::Time::min();
  }
}

void Stopper::advance(os::Time now) {
  std::erase_if(targets_, [](const auto& target) { return !os::read_stat(target.first); });
  const bool others_left =
      !std::ranges::all_of(targets_, [](const auto& target) { return target.second.janitor; });
  for (auto& [pid, target] : targets_) {
    if (target.janitor && others_left) {
      target.kill_at = now + kTimeToTidy;
    }
    if (now < target.kill_at) {
      continue;
    }
    const std::uint64_t written = os::read_traffic(pid).written;
    if (now < target.latest && written >= std::exchange(target.written, written) + kSavingBytes) {
      target.kill_at = std::min(now + kSavingGrace, target.latest);
    } else {
      os::send_signal(pid, target.handle, SIGKILL);
      target.kill_at = os::kNever;
    }
  }
}

}  // namespace instep::supervisor
