// What the judge knows about a Job's own calls.
#pragma once

#include "instep/judge/scene.hpp"

namespace instep::judge {

// A rank that waits for its step to be decided answers the calls of that step, so they do not wait for it.
void excuse_ranks_that_drain(const Scene& scene, std::vector<Need>& needs);

// Whether the rank has kept a step waiting, and made no progress, for the policy's `step_timeout`.
bool stalls_step(const Scene& scene, const Need& need, const Policy& policy, Rank rank);

// For ranks that have parted ways in a Job's loop. Empty where nothing shows that.
std::string hint_for_job(const Scene& scene, const Verdict& verdict);

}  // namespace instep::judge
