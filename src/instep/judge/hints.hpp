// Likely causes, drawn from the calls alone. Where the evidence allows several, a hint names them all.
#pragma once

#include "instep/judge/scene.hpp"

namespace instep::judge {

// The ranks that made one call.
struct Camp {
  const Entry* entry;
  std::vector<Rank> ranks;
};

// Adds a line for each of the origins that the user may not know to communicate.
std::string with_rules(std::string hint, const std::set<journal::Origin>& origins);
std::string hint_for_mismatch(const Scene& scene, const std::vector<Camp>& camps);
std::string hint_for_departure(const Scene& scene, const Need& need, const std::vector<Rank>& gone);

}  // namespace instep::judge
