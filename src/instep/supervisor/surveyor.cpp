#include "instep/supervisor/surveyor.hpp"

namespace instep::supervisor {
namespace {

constexpr std::chrono::seconds kSurveyInterval{1};
constexpr std::chrono::seconds kLongWait{1};

bool any_has_stepped(const Registry* registry) {
  return registry != nullptr && std::ranges::any_of(registry->alive, [](const auto& entry) {
           return entry.second->activity && entry.second->activity->best_milestone();
         });
}

void name_awaited_ranks(const judge::Ledger& ledger, std::vector<RankSurvey>& ranks) {
  std::map<Rank, RankSurvey*> waiting;
  for (RankSurvey& rank : ranks) {
    if (rank.state == "peers" && rank.waited >= kLongWait) {
      waiting[rank.rank] = &rank;
    }
  }
  for (auto it = ledger.groups().begin(); !waiting.empty() && it != ledger.groups().end(); ++it) {
    const judge::Group& group = it->second;
    judge::Group::each_entry(group, [&](const judge::Entry& entry) {
      if (const auto found = waiting.find(entry.rank); found != waiting.end()) {
        found->second->awaits = group.missing_for(entry);
        if (!found->second->awaits.empty()) {
          waiting.erase(found);
        }
      }
    });
  }
}

}  // namespace

void Surveyor::glance() {
  for (auto& [rank, track] : tracks_) {
    track.glance();
  }
}

bool Surveyor::is_due(const Registry* registry, os::Time now) const {
  return now >= next_ || (!has_stepped_ && any_has_stepped(registry));
}

Survey Surveyor::survey(const Registry* registry, const Placement* placement, os::Time now) {
  next_ = now + kSurveyInterval;
  has_stepped_ = has_stepped_ || any_has_stepped(registry);
  const World* world = registry == nullptr ? nullptr : follow_ranks(*registry);
  Survey survey{.world_size = world_size_};
  if (placement != nullptr) {
    survey = {placement->own_name(), placement->plan.run_id, placement->plan.generation, placement->size()};
  }
  for (auto& [rank, track] : tracks_) {
    survey.ranks.push_back(track.survey(now));
  }
  if (world != nullptr && !world->is_shared()) {
    name_awaited_ranks(world->ledger(), survey.ranks);
  }
  return survey;
}

const World* Surveyor::follow_ranks(const Registry& registry) {
  const auto follow = [&](const std::shared_ptr<Process>& process) {
    const auto known = tracks_.find(process->rank);
    if (known == tracks_.end() || known->second.process() != process) {
      tracks_.insert_or_assign(process->rank, Track(process));
    }
  };
  // A helper's world, such as an evaluation's, gives way to the job's.
  const auto main = std::ranges::max_element(registry.worlds, {}, [](const auto& world) {
    return std::tuple(world->of_launched_ranks, world->ledger().size(), world->id);
  });
  if (tracks_.empty()) {
    for (const auto& process : registry.launched) {
      if (process->launched_as) {
        follow(process);
      }
    }
    world_size_ = static_cast<int>(tracks_.size());
  }
  if (main == registry.worlds.end() ||
      (!(*main)->of_launched_ranks && (*main)->ledger().size() < world_size_ && !registry.launched.empty() &&
       registry.launched[0]->launched_as)) {
    return nullptr;
  }
  world_size_ = (*main)->ledger().size();
  std::erase_if(tracks_, [&](const auto& track) {
    return track.first >= world_size_ || track.first != track.second.process()->rank;
  });
  for (const auto& process : (*main)->processes()) {
    if (process) {
      follow(process);
    }
  }
  return main->get();
}

std::vector<judge::Lap> Surveyor::take_laps(os::Duration least) {
  std::vector<judge::Lap> laps;
  if (std::ranges::all_of(tracks_, [&](const auto& track) {
        return track.second.lap().length >= least && track.second.lap().steps >= judge::kLeastStepsInLap;
      })) {
    for (auto& [rank, track] : tracks_) {
      laps.push_back(track.take_lap());
    }
  }
  return laps;
}

void Surveyor::forget() {
  tracks_.clear();
  has_stepped_ = false;
}

}  // namespace instep::supervisor
