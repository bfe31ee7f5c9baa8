// Runs a call in a group of one, for `job.once` and `job.evaluate`.
#pragma once

#include "instep/guard/invocation.hpp"

namespace instep::guard {

// The Work has finished.
WorkPtr run_alone(const Invocation& call);

}  // namespace instep::guard
