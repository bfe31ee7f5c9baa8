// Puts each world before the judge, with facts that are fresh enough, and publishes what it concludes.
#pragma once

#include "instep/supervisor/registry.hpp"

namespace instep::supervisor {

class Court {
 public:
  struct Outcome {
    bool pending = false;  // a verdict is on its way
    bool verdict = false;
    bool regrouped = false;
    bool stop_job = false;
    std::vector<pid_t> stop;  // under `watch`, the ranks of a world whose time is up
  };

  Court(const Settings& settings, Registry& registry, EventQueue& events)
      : settings_(settings), registry_(registry), events_(events) {}

  Outcome sit(os::Time now);
  // What happens to today's worlds from now on is no fault of theirs.
  void dismiss();
  // The last world, or the launch itself, ended in a verdict that still stands.
  [[nodiscard]] bool convicted() const;

 private:
  void hear(World& world, os::Time now, Outcome& outcome);
  void hear_launch(os::Time now, Outcome& outcome);
  void enforce(World& world, os::Time now, Outcome& outcome);
  void sample(std::span<const std::shared_ptr<Process>> processes, os::Time now);
  void publish(judge::Verdict verdict, std::span<const std::shared_ptr<Process>> processes);

  const Settings& settings_;
  Registry& registry_;
  EventQueue& events_;
  GroupId newest_world_ = GroupId::none;
  std::set<GroupId> standing_;  // the worlds whose verdicts stand; none is the launch
  os::Time stop_launch_at_ = os::kNever;
  bool dismissed_ = false;
};

}  // namespace instep::supervisor
