// One start of the job: its processes, its store and its verdict, until nothing of it is left.
#pragma once

#include "instep/supervisor/court.hpp"
#include "instep/supervisor/keeper.hpp"
#include "instep/supervisor/restart.hpp"
#include "instep/supervisor/stopper.hpp"

namespace instep::supervisor {

class Attempt {
 public:
  // What would follow a failure with this verdict, or with none.
  using Forecast = std::function<RestartDecision(std::optional<judge::Kind>)>;

  // `placement` is null in a job on one host.
  Attempt(const Settings& settings, const Placement* placement, EventQueue& events, Relay& relay,
          Vault& vault, Forecast forecast);

  // Forks from `warm` unless that is null. A watched command joins the process group `group`.
  void launch(int number, WarmParent* warm, pid_t group);

  [[nodiscard]] std::vector<RankDetail> launched() const;

  Registry& registry() { return registry_; }
  void child_ended(pid_t pid, int wait_status, os::Time now);
  // Returns whether the attempt is over. `others` are children of the supervisor that are not the job's.
  bool advance(os::Time now, std::span<const pid_t> others);
  // Each moment then delays the next attempt.
  [[nodiscard]] bool restart_is_due() const;

  void stop(int signal, os::Duration grace, os::Time now);
  void stop_soon(os::Time now);
  void kill_now() { stopper_.kill_now(); }
  // Under `watch` the command decides what a signal means.
  void pass_on(const Signal& signal, os::Time now);

  // For a job on several hosts.
  void rule(cluster::Ruling ruling, os::Time now);
  void wind_up(os::Time now);
  void go_on_alone(os::Time now);  // the coordinator is lost
  void ask_for_pause();
  std::optional<cluster::Ruling> take_charge() { return court_.take_charge(); }
  [[nodiscard]] bool was_stopped() const { return was_stopped_; }
  [[nodiscard]] bool has_failed_rank() const;

  [[nodiscard]] int status() const;
  [[nodiscard]] std::optional<judge::Kind> verdict() const { return court_.standing_verdict(); }
  [[nodiscard]] bool refused() const;

 private:
  struct Leftovers {
    os::Time since;
    os::Time active_at;
    os::Usage usage;
  };

  // Returns whether a verdict is on its way.
  bool hold_court(os::Time now);
  void carry_out(const Court::Outcome& outcome, os::Time now);
  [[nodiscard]] RestartDecision forecast(std::optional<judge::Kind> verdict) const;
  void call_for_last_hand_over(os::Time now);
  bool clear_up(os::Time now, const std::vector<pid_t>& left, bool given_up);
  bool let_finish(const std::vector<pid_t>& left, os::Time now);

  const Settings& settings_;
  EventQueue& events_;
  Relay& relay_;
  Forecast forecast_;
  Registry registry_;
  Court court_;
  Stopper stopper_;

  pid_t store_ = 0;
  std::optional<RestartDecision> ruled_;  // by the coordinator, with its verdict
  bool alone_;                            // no coordinator will stop the ranks
  bool was_stopped_ = false;
  bool stopping_ = false;  // the ranks, or what they have left behind
  std::optional<Leftovers> leftovers_;
  std::optional<os::Time> give_up_at_;
  os::Time last_hand_over_at_ = os::kNever;
};

}  // namespace instep::supervisor
