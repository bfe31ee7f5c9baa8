// Passes a call on to NCCL unchanged, and stands in for the timers that instep has lifted.
#pragma once

#include <c10/util/FunctionRef.h>

#include "instep/guard/invocation.hpp"
#include "instep/guard/watched_work.hpp"

namespace instep::guard {

// `record` is in the journal already. `pass_on` leaves the call's Work, if it has one, on top of `stack`.
void run_on_nccl(const WatchedCall& watched, const journal::Record& record, const Invocation& call,
                 const c10::Stack& stack, c10::function_ref<void()> pass_on);

}  // namespace instep::guard
