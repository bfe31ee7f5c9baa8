// Looks for the processes that could still join a world.
#pragma once

#include "instep/supervisor/world.hpp"

namespace instep::supervisor {

// Ranks that disagree in init_process_group wait in several worlds. One gives the notices of all,
// and the first verdict stands for all.
struct Absence {
  std::vector<World*> splinters;
  bool told_by_another = false;
};

// Says why in an `absent` verdict or notice, if the missing processes wait elsewhere or are too few.
Absence explain_absence(const World& world, std::span<const std::shared_ptr<World>> worlds,
                        judge::Verdict& verdict, os::Time now);

}  // namespace instep::supervisor
