// Runs a call on Gloo, and emulates there what our transport offers beyond it.
#pragma once

#include "instep/guard/staging.hpp"

namespace instep::guard {

// Nothing for a dtype that Gloo cannot reduce. It moves any data as bytes.
std::optional<at::ScalarType> gloo_type_of(journal::DType dtype);

// Every rank picks the same Gloo calls, since the choice rests only on what the ranks must agree on. A
// collective also waits for `earlier`, unless that is null.
WorkPtr run_on_gloo(c10d::Backend& gloo, const Invocation& call, const journal::Call& described,
                    std::shared_ptr<Staging> staging, FuturePtr earlier);

// Makes every call that waits on this Gloo group fail, here and on the peers.
void interrupt_gloo(c10d::Backend& gloo);

}  // namespace instep::guard
