// What two levels need beside a group's own Gloo: a bridge between its hosts, which is a further Gloo
// backend.
#pragma once

#include "instep/guard/errors.hpp"
#include "instep/rank/group.hpp"

namespace instep::guard {

// Completes when the group's calls in two levels that were made so far have ended. Null if there are none.
FuturePtr end_of_two_level_calls(const std::shared_ptr<rank::Group>& group);

}  // namespace instep::guard
