// Likely causes, drawn from the calls alone. Where the evidence allows several, a hint names them all.
#pragma once

#include "instep/judge/scene.hpp"

namespace instep::judge {

// The ranks that made one call.
struct Camp {
  const Entry* entry;
  std::vector<Rank> ranks;
};

std::string hint_for_mismatch(const Scene& scene, const std::vector<Camp>& camps);
std::string hint_for_departure(const Scene& scene, const Need& need, const std::vector<Rank>& gone);

}  // namespace instep::judge
