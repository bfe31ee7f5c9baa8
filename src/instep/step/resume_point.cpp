#include "instep/step/resume_point.hpp"

#include <algorithm>

namespace instep::step {

Plan plan_for(std::span<const Standing> ranks) {
  if (std::ranges::any_of(ranks, [&](const Standing& rank) { return rank.history != ranks[0].history; })) {
    return {Plan::Kind::diverged};
  }
  if (const int signal = std::ranges::max(ranks, {}, &Standing::signal).signal; signal != 0) {
    return {.kind = Plan::Kind::signalled, .signal = signal};
  }
  if (std::ranges::any_of(ranks, &Standing::stops)) {
    return {Plan::Kind::stop};
  }
  // A job that may be about to finish is left to do so.
  const auto has_batch = [](const Standing& rank) { return rank.batches != 0; };
  if (std::ranges::any_of(ranks, &Standing::pauses) && std::ranges::any_of(ranks, has_batch)) {
    return {Plan::Kind::paused};
  }
  if (std::ranges::all_of(ranks, has_batch)) {
    return {Plan::Kind::even};
  }
  Plan plan;
  for (journal::Rank rank = 0; rank < std::ssize(ranks); ++rank) {
    if (ranks[rank].batches != 0) {
      plan.real.push_back(rank);
    }
    plan.needs_loan |= ranks[rank].batches == 0 && !ranks[rank].has_filler;
    plan.filler_length = std::max(plan.filler_length, ranks[rank].batches);
  }
  plan.kind = plan.real.empty() ? Plan::Kind::ran_out : Plan::Kind::uneven;
  return plan;
}

}  // namespace instep::step
