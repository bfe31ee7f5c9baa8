// The supervisor's surveys of its ranks. In a job of several hosts, the coordinator compares their laps.

#include "instep/supervisor/supervisor.hpp"

namespace instep::supervisor {

void Supervisor::survey(bool attempt_is_over) {
  const bool runs = attempt_ && (attempt_is_over || running_ || !envoy_);
  const Registry* registry = runs ? &attempt_->registry() : nullptr;
  surveyor_.glance();
  if (!attempt_is_over && !surveyor_.is_due(registry, now_)) {
    return;
  }
  Survey found = surveyor_.survey(registry, placement_ ? &*placement_ : nullptr, now_);
  const int world_size = found.world_size;
  events_.push({.kind = Event::Kind::survey, .survey = std::move(found)});
  if (attempt_is_over) {
    surveyor_.forget();
    pace_.forget();
    return;
  }
  std::vector<judge::Lap> laps = surveyor_.take_laps(judge::least_lap(settings_.policy));
  if (laps.empty() || !runs || attempt_->verdict() || attempt_->was_stopped()) {
    return;
  }
  if (envoy_ && placement_) {
    envoy_->send(cluster::Laps{placement_->plan.generation, std::move(laps)}, now_);
  } else if (auto warning = pace_.add(laps, world_size)) {
    events_.push({.kind = Event::Kind::warning, .about = std::move(*warning)});
  }
}

}  // namespace instep::supervisor
