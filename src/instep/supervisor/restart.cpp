#include "instep/supervisor/restart.hpp"

namespace instep::supervisor {

RestartDecision decide_restart(const RestartRules& rules, const Failure& failure) {
  const int limit = rules.limit.value_or(0);
  if (limit == 0 || failure.signalled) {
    return {};
  }
  if (failure.verdict == judge::Kind::mismatch && !rules.observe) {
    return {.reason = "no restart will follow, since a mismatch would only happen again"};
  }
  if (failure.restarts >= limit) {
    return {.reason = "no restart will follow, since --max-restarts is " + std::to_string(limit)};
  }
  return {.restart = true,
          .reason = "restart " + std::to_string(failure.restarts + 1) + " of " + std::to_string(limit)};
}

}  // namespace instep::supervisor
