// The event loop that runs one job, attempt after attempt. One thread owns all of its state.
#pragma once

#include <atomic>
#include <thread>

#include "instep/supervisor/alerts.hpp"
#include "instep/supervisor/attempt.hpp"
#include "instep/supervisor/envoy.hpp"
#include "instep/supervisor/surveyor.hpp"

namespace instep::supervisor {

class Supervisor {
 public:
  // This process must be the keeper's child. The supervisor waits for all of its children.
  Supervisor(Settings settings, Keeper& keeper);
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
  // Once the job has ended: waits for its output to be written or dropped.
  void settle_output() { relay_.finish(); }
  [[nodiscard]] std::uint64_t dropped_bytes() const { return relay_.dropped_bytes(); }
  // Likewise: the Jobs' state, which is lost unless the caller writes it to disk.
  std::vector<Vault::Copy> take_copies() { return vault_.take_copies(); }

 private:
  void run();
  void guarded(void (Supervisor::*step)());
  void turn();
  void wait();
  void on_signal(const Signal& signal);
  void reap();
  void look_out();  // in sightings.cpp
  void prepare_attempt();
  void launch_when_ready();
  void conclude_attempt();
  void end(int status, bool in_verdict = false);
  [[nodiscard]] RestartDecision forecast(std::optional<judge::Kind> verdict, bool refused = false) const;
  [[nodiscard]] std::vector<pid_t> other_children() const;

  // In supervisor_surveys.cpp.
  void survey(bool attempt_is_over);

  // In supervisor_hosts.cpp.
  void join_hosts();
  void turn_among_hosts();
  void keep_in_touch();
  void lose_coordinator(judge::Verdict verdict);
  void show_pulse();
  void obey(cluster::Plan& plan);
  void obey(cluster::Probe& probe);
  void obey(cluster::Ruling& ruling);
  void obey(cluster::Word& word);
  void obey(cluster::Order& order);
  void obey(cluster::Roll& roll);
  void obey(cluster::Refusal& refusal);
  void obey(cluster::End& end);
  // The delegate keeps these to itself.
  void obey(cluster::Challenge& /*challenge*/) {}
  void obey(cluster::Beat& /*beat*/) {}
  void say_lines(std::string_view text, std::string fields, std::string name);
  [[nodiscard]] bool is_current(cluster::Generation generation) const;

  Settings settings_;
  Keeper& keeper_;
  WarmParent* warm_;
  EventQueue events_;
  Vault vault_;
  judge::Lookout lookout_;
  Relay relay_;
  Alerts alerts_{relay_};
  std::vector<pid_t> strangers_;  // children from before this job
  os::Descriptor doorbell_;

  // Counts only time that the loop saw pass, so that Ctrl-Z or a frozen cgroup expires nothing.
  os::Time now_ = os::Clock::now();
  os::Time last_turn_ = now_;
  std::optional<Placement> placement_;
  std::optional<Attempt> attempt_;  // none while the warm parent gets ready
  os::Time start_cold_at_;
  bool warm_asked_ = false;
  int attempt_number_ = 0;
  int restarts_ = 0;  // a change of hosts is none
  std::optional<Signal> stop_signal_;
  os::Time signalled_until_{};  // under `watch`, where the command may survive a signal
  int faults_ = 0;              // of the loop itself
  bool ended_ = false;
  Surveyor surveyor_;
  judge::Pace pace_;

  // As one of several hosts. An attempt stays until the next, since the coordinator may still ask about it.
  std::optional<Envoy> envoy_;
  std::optional<cluster::End> ending_;
  bool running_ = false;  // the present generation's ranks run, or are about to
  bool pause_asked_ = false;
  bool told_roll_ = false;
  bool judged_between_attempts_ = false;
  bool detached_ = false;   // it only observes, and its ranks have outlived the coordinator
  bool impatient_ = false;  // the user has pressed Ctrl-C again

  std::atomic<bool> finish_requested_ = false;
  std::thread thread_;
};

}  // namespace instep::supervisor
