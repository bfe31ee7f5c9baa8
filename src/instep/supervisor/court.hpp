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

  // `foreword` is called just before a verdict on the launched ranks is published. It returns whether a
  // restart will follow.
  Court(const Settings& settings, Registry& registry, EventQueue& events,
        std::function<bool(judge::Kind)> foreword)
      : settings_(settings), registry_(registry), events_(events), foreword_(std::move(foreword)) {}

  // In a hurry, it does not wait for evidence to grow old.
  Outcome sit(os::Time now, bool hurry);
  // Publishes and enforces the coordinator's verdict.
  Outcome enter(cluster::Ruling ruling, os::Time now);
  // Ends the job's worlds as a verdict would, since they cannot go on without another host's ranks.
  void wind_up(os::Time now);
  // The last verdict on the launched ranks that this host has reached alone.
  std::optional<cluster::Ruling> take_charge() { return std::exchange(charge_, std::nullopt); }
  // What happens to today's worlds from now on is no fault of theirs.
  void dismiss();
  // The command has had a signal, and may end its ranks in any way for a while.
  void excuse_endings(os::Time until) { excused_until_ = until; }
  // The verdict, if it still stands, in which the last world or the launch itself ended.
  [[nodiscard]] std::optional<judge::Kind> standing_verdict() const;

 private:
  struct Standing {
    judge::Kind kind;
    bool on_launched_ranks;
  };

  void hear(World& world, os::Time now, Outcome& outcome);
  void convict(World& world, judge::Verdict verdict, os::Time now, Outcome& outcome);
  void hear_launch(os::Time now, Outcome& outcome);
  void hear_lingering(const std::shared_ptr<Process>& process, os::Time now, Outcome& outcome);
  [[nodiscard]] bool ranks_convicted() const;
  void enforce(World& world, os::Time now, Outcome& outcome);
  void sample(std::span<const std::shared_ptr<Process>> processes, os::Time now);
  void publish(judge::Verdict verdict, bool on_launched_ranks,
               std::span<const std::shared_ptr<Process>> processes);

  const Settings& settings_;
  Registry& registry_;
  EventQueue& events_;
  std::function<bool(judge::Kind)> foreword_;
  os::Duration head_start_{};
  GroupId newest_world_ = GroupId::none;
  std::map<GroupId, Standing> standing_;  // by world; none is the launch
  os::Time stop_launch_at_ = os::kNever;
  os::Time excused_until_{};
  std::optional<os::Time> side_verdict_at_;
  std::vector<RankDetail> details_from_afar_;  // for the verdict that is being published
  std::optional<cluster::Ruling> charge_;
  bool ranks_have_world_ = false;
  bool dismissed_ = false;
};

}  // namespace instep::supervisor
