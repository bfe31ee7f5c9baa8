// Brings what ranks show of themselves before the lookout: this supervisor's, and the coordinator's.

#include "instep/supervisor/supervisor.hpp"

namespace instep::supervisor {
namespace {

judge::Sighting sighting_at(const Process& process, journal::Site site) {
  const std::vector<std::string>& files = process.facts.files;
  if (site.file == 0 || site.file > files.size()) {
    return {.rank = process.rank};
  }
  return {.rank = process.rank, .file = files[site.file - 1], .line = static_cast<int>(site.line)};
}

}  // namespace

// Ranks that have made different numbers of calls are at different steps, whatever their own counts say.
std::optional<std::uint64_t> World::moment_of(GroupId group_id, Rank rank) const {
  const auto found = ledger_.groups().find(group_id);
  if (settled || found == ledger_.groups().end() || !found->second.followed ||
      !found->second.places.contains(rank)) {
    return std::nullopt;
  }
  const judge::Group& group = found->second;
  std::uint64_t moment = journal::digest(group.key, is_shared() ? key : static_cast<std::uint32_t>(id));
  for (const journal::Lane lane : {journal::Lane::cpu, journal::Lane::device}) {
    const judge::Group::Lane& calls = group.lanes[static_cast<std::size_t>(lane)];
    const auto place = static_cast<std::size_t>(group.places.at(rank));
    moment =
        journal::digest(moment, calls.matched + (place < calls.open.size() ? calls.open[place].size() : 0));
  }
  return moment;
}

Registry::Reply Registry::answer(const std::shared_ptr<Process>& process, journal::Glimpse& glimpse,
                                 os::Time /*now*/) {
  const auto world = process->world.lock();
  if (const auto moment = world ? world->moment_of(glimpse.group, process->rank) : std::nullopt) {
    const int host = placement == nullptr || world->is_shared() ? 0 : placement->plan.place + 1;
    judge::Sighting& sighting = sightings.emplace_back(sighting_at(*process, glimpse.site));
    sighting.occasion = journal::digest(journal::digest(*moment, host), glimpse.subject);
    sighting.occasion = journal::digest(sighting.occasion, glimpse.updates);
    sighting.updates = glimpse.updates;
    sighting.names = std::move(glimpse.names);
    sighting.marks = std::move(glimpse.marks);
  }
  return {};
}

Registry::Reply Registry::answer(const std::shared_ptr<Process>& process, journal::RepeatedOrder& repeat,
                                 os::Time /*now*/) {
  sightings.emplace_back(sighting_at(*process, repeat.site)).kind = judge::Sighting::Kind::repeated_order;
  return {};
}

void Supervisor::look_out() {
  for (judge::Sighting& sighting : std::exchange(attempt_->registry().sightings, {})) {
    sighting.occasion = journal::digest(
        sighting.occasion, placement_ ? placement_->plan.generation : static_cast<unsigned>(attempt_number_));
    judge::Lookout::Outcome outcome = lookout_.add(sighting);
    if (envoy_ && outcome.is_news) {
      envoy_->send(std::move(sighting), now_);
    } else if (!envoy_ && outcome.warning) {
      events_.push({.kind = Event::Kind::warning, .about = std::move(*outcome.warning)});
    }
  }
}

}  // namespace instep::supervisor
