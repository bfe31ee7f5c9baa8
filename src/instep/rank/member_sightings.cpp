// What a process shows its supervisor, so that faults which make no noise can be found.

#include "instep/rank/member.hpp"

namespace instep::rank {

void Member::show_replica(std::uintptr_t handle, journal::Glimpse glimpse) {
  if (const auto group = find(handle)) {
    glimpse.group = group->id;
    glimpse.site = users_line();
    ask(std::move(glimpse));
  }
}

}  // namespace instep::rank
