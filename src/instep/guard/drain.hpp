// Makes this rank's side of a call that its peers have made, with zeros.
#pragma once

#include "instep/guard/operators.hpp"
#include "instep/rank/group.hpp"
#include "instep/step/commit.hpp"

namespace instep::guard {

// All that another rank needs to know of the call.
std::string describe_for_drain(const Operator& known, const Invocation& call);

struct Drained {
  WorkPtr work;  // null where the operator gives none
  c10::Device device;
};

// It uses the peers' operator, since a backend may run each variant differently.
Drained start_drain(const rank::Group& group, const c10::intrusive_ptr<c10d::ProcessGroup>& process_group,
                    const step::Drain& drain, c10::DeviceIndex own_device);

}  // namespace instep::guard
