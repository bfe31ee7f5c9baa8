#include "instep/judge/job.hpp"

namespace instep::judge {
namespace {

using journal::Op;

bool is_agreement(const Entry& entry) { return entry.record.call.op == Op::job_step; }

// Where a rank is, by its open calls.
struct Place {
  bool in_step = false;
  bool between_steps = false;
  bool between_epochs = false;
  std::optional<Op> shared_call;  // job.once and the like
};

std::vector<Place> places_of(const Scene& scene) {
  std::vector<Place> places(scene.ledger.size());
  for (const auto& [id, group] : scene.ledger.groups()) {
    Group::each_entry(group, [&](const Entry& entry) {
      const Op op = entry.record.call.op;
      Place& place = places[entry.rank];
      place.in_step |= entry.record.in_step || is_agreement(entry);
      place.between_steps |= op == Op::job_batch;
      place.between_epochs |= op == Op::job_epoch;
      if (op == Op::job_once || op == Op::job_evaluate || op == Op::job_metrics || op == Op::job_loop ||
          op == Op::job_save) {
        place.shared_call = op;
      }
    });
  }
  // Across hosts a rank may go on to its step without waiting at the resume point.
  for (Place& place : places) {
    place.between_steps &= !place.in_step;
  }
  return places;
}

}  // namespace

void excuse_ranks_that_drain(const Scene& scene, std::vector<Need>& needs) {
  std::set<Rank> draining;
  for (const Need& need : needs) {
    if (need.entry != nullptr && is_agreement(*need.entry) && scene.stands(need)) {
      draining.insert(need.rank);
    }
  }
  // The old lists are kept, so that no new one takes their identity.
  std::map<RankList::Identity, std::pair<RankList, RankList>> shortened;
  for (Need& need : needs) {
    if (draining.empty() || need.entry == nullptr || !need.entry->record.in_step) {
      continue;
    }
    const auto [lists, is_new] = shortened.try_emplace(need.missing.identity());
    if (is_new) {
      std::vector<Rank> rest = need.missing.all();
      std::erase_if(rest, [&](Rank rank) { return draining.contains(rank); });
      lists->second = {need.missing, std::move(rest)};
    }
    need.missing = lists->second.second;
  }
}

bool stalls_step(const Scene& scene, const Need& need, const Policy& policy, Rank rank) {
  const RankFacts* facts = scene.facts(rank);
  if (!policy.step_timeout || policy.stall_timeout || facts == nullptr) {
    return false;
  }
  // A call that all have made is no longer known, and only a stopped rank is sure to hold it up.
  const Entry* call = need.entry;
  const bool of_step =
      call == nullptr ? need.asleep && facts->stopped
                      : call->record.in_step || is_agreement(*call) || call->record.call.op == Op::job_batch;
  return of_step && scene.now - std::max({need.since, facts->last_debugged, facts->last_progress}) >=
                        *policy.step_timeout;
}

std::string hint_for_job(const Scene& scene, const Verdict& verdict) {
  if (verdict.kind != Kind::mismatch && verdict.kind != Kind::left) {
    return "";
  }
  const std::vector<Place> places = places_of(scene);
  const auto stepping = std::ranges::count_if(places, &Place::in_step);
  const auto between = std::ranges::count_if(places, &Place::between_steps);
  if (stepping != 0 && between != 0 && stepping + between == std::ssize(places)) {
    return "Every rank must enter `with job.step():` for every batch. To drop one, call step.skip() in the "
           "block.";
  }
  const auto looping =
      stepping + between != 0 ? stepping + between : std::ranges::count_if(places, &Place::between_epochs);
  if (looping == std::ssize(places)) {
    return "";
  }
  const auto shared =
      std::ranges::find_if(places, [](const Place& place) { return place.shared_call.has_value(); });
  std::string hint = shared == places.end()
                         ? ""
                         : "Every rank must call " + std::string(name_of(*shared->shared_call)) + ".";
  if (looping != 0) {
    hint += hint.empty() ? "" : " ";
    hint += "No rank may leave a Job's loop alone: in place of `break`, call job.stop().";
  }
  return hint;
}

}  // namespace instep::judge
