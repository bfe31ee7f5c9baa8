// Runs the user's commands for verdicts, each under a time limit.
#pragma once

#include <map>
#include <mutex>

#include "instep/os/clock.hpp"
#include "instep/os/process.hpp"
#include "instep/supervisor/output/relay.hpp"

namespace instep::supervisor {

class Alerts {
 public:
  explicit Alerts(Relay& relay) : relay_(relay) {}

  // Any thread may call this. The rest is for the event loop.
  void request(os::Program program, os::Duration limit);

  void tend(os::Time now);
  void child_ended(pid_t pid, int wait_status);
  void expire_all();
  [[nodiscard]] std::vector<pid_t> running() const;

 private:
  Relay& relay_;
  std::map<pid_t, os::Time> deadlines_;
  std::mutex mutex_;
  std::vector<std::pair<os::Program, os::Duration>> requested_;
};

}  // namespace instep::supervisor
