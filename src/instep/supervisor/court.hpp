// Puts each world before the judge, with facts that are fresh enough, and publishes what it concludes.
#pragma once

#include "instep/supervisor/registry.hpp"

namespace instep::supervisor {

class Court {
 public:
  struct Outcome {
    bool pending = false;  // a verdict is on its way
    bool verdict = false;  // on the launched ranks
    bool regrouped = false;
    bool stop_job = false;
    std::vector<pid_t> stop;  // the ranks of a world whose time is up
  };

  Court(const Settings& settings, Registry& registry, EventQueue& events)
      : settings_(settings), registry_(registry), events_(events) {}

  Outcome sit(os::Time now);
  // What happens to today's worlds from now on is no fault of theirs.
  void dismiss();
  // The command has had a signal, and may end its ranks in any way for a while.
  void excuse_endings(os::Time until) { excused_until_ = until; }
  // The last world, or the launch itself, ended in a verdict that still stands.
  [[nodiscard]] bool convicted() const;

 private:
  void hear(World& world, os::Time now, Outcome& outcome);
  void convict(World& world, judge::Verdict verdict, os::Time now, Outcome& outcome);
  void hear_launch(os::Time now, Outcome& outcome);
  [[nodiscard]] bool ranks_convicted() const;
  void enforce(World& world, os::Time now, Outcome& outcome);
  void sample(std::span<const std::shared_ptr<Process>> processes, os::Time now);
  void publish(judge::Verdict verdict, std::span<const std::shared_ptr<Process>> processes);

  const Settings& settings_;
  Registry& registry_;
  EventQueue& events_;
  GroupId newest_world_ = GroupId::none;
  // The worlds whose verdicts stand, and whether each is the launched ranks' own. None is the launch.
  std::map<GroupId, bool> standing_;
  os::Time stop_launch_at_ = os::kNever;
  os::Time excused_until_{};
  os::Time side_verdict_at_{};
  bool ranks_have_world_ = false;
  bool dismissed_ = false;
};

}  // namespace instep::supervisor
