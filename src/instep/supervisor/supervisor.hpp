// The event loop that starts, watches and stops one job's processes. One thread owns all of its state.
#pragma once

#include <csignal>
#include <mutex>
#include <thread>

#include "instep/supervisor/court.hpp"
#include "instep/supervisor/stopper.hpp"

namespace instep::supervisor {

class Supervisor {
 public:
  // Takes over the signals and the children of this process, so it must be made while there is one thread.
  explicit Supervisor(Settings settings);
  Supervisor(const Supervisor&) = delete;
  Supervisor& operator=(const Supervisor&) = delete;
  ~Supervisor();

  // The last event is `ended`.
  Event next_event() { return events_.pop(); }
  void say(std::string text) { relay_.say(std::move(text)); }
  // Runs the user's alert, and kills it after `limit`.
  void alert(os::Program program, os::Duration limit);
  // Stops whatever still runs, waits for the alerts, and flushes all output.
  void finish();

 private:
  struct Alert {
    os::Program program;
    os::Duration limit{};
    os::Time deadline;
  };

  struct Leftovers {
    os::Time since;
    os::Time active_at;
    os::Usage usage;
  };

  void run();
  void launch();
  void turn();
  void read_signals();
  void on_signal(int signal, bool from_terminal);
  void reap();
  void supervise();
  bool let_finish(std::vector<pid_t> left);
  void stop_job(int signal, os::Duration grace);
  void tend_alerts();
  [[nodiscard]] std::vector<pid_t> job_processes() const;
  [[nodiscard]] int exit_status() const;

  Settings settings_;
  os::Descriptor signals_;
  std::vector<pid_t> strangers_;  // children from before, such as a shell's process substitutions
  EventQueue events_;
  Relay relay_;
  Registry registry_;
  Court court_;
  Stopper stopper_;

  // Counts only time that the loop saw pass, so that Ctrl-Z or a frozen cgroup expires nothing.
  os::Time now_ = os::Clock::now();
  os::Time last_turn_ = now_;
  pid_t store_ = 0;
  int stop_signal_ = 0;
  bool stopping_ = false;
  int faults_ = 0;  // of the loop itself
  std::optional<Leftovers> leftovers_;
  std::optional<os::Time> give_up_at_;
  bool ended_ = false;
  std::map<pid_t, Alert> alerts_;

  std::mutex inbox_mutex_;
  std::vector<Alert> requested_alerts_;
  bool finish_requested_ = false;
  std::thread thread_;
};

}  // namespace instep::supervisor
