#include "instep/supervisor/stopper.hpp"

#include <algorithm>
#include <csignal>

#include "instep/os/process.hpp"
#include "instep/os/procfs.hpp"

namespace instep::supervisor {
namespace {

constexpr std::uint64_t kSavingBytes = std::uint64_t{64} * 1024;
constexpr std::chrono::seconds kSavingGrace{2};

}  // namespace

void Stopper::stop(std::span<const pid_t> pids, int signal, os::Time kill_at, os::Time latest) {
  for (const pid_t pid : pids) {
    if (!targets_.contains(pid)) {
      const Target& target =
          targets_[pid] = {os::open_process(pid), kill_at, latest, os::read_traffic(pid).written};
      os::send_signal(pid, target.handle, signal);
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
  for (auto& [pid, target] : targets_) {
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
