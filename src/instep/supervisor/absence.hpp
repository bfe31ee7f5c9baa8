// Looks for the processes that could still join a world.
#pragma once

#include "instep/supervisor/world.hpp"

namespace instep::supervisor {

// Adds a hint to an `absent` verdict or notice, if there are too few of them.
void explain_absence(const World& world, judge::Verdict& verdict);

}  // namespace instep::supervisor
