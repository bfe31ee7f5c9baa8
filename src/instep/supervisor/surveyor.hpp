// Looks at this host's ranks once a second, for `instep status`, the timeline and the warning of a slow rank.
#pragma once

#include "instep/supervisor/registry.hpp"
#include "instep/supervisor/track.hpp"

namespace instep::supervisor {

class Surveyor {
 public:
  // For each turn of the event loop, after the journals have been read.
  void glance();
  // `registry` is null while no attempt runs. An attempt's first step is surveyed at once, since it ends
  // the time that the start has cost.
  [[nodiscard]] bool is_due(const Registry* registry, os::Time now) const;
  Survey survey(const Registry* registry, const Placement* placement, os::Time now);
  // Empty until every rank has had the time and the steps for one.
  std::vector<judge::Lap> take_laps(os::Duration least);
  // The attempt is over.
  void forget();

 private:
  // Returns the world that the ranks are in, if they have one.
  const World* follow_ranks(const Registry& registry);

  std::map<Rank, Track> tracks_;
  int world_size_ = 0;
  os::Time next_{};
  bool has_stepped_ = false;
};

}  // namespace instep::supervisor
