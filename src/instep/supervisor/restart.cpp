#include "instep/supervisor/restart.hpp"

namespace instep::supervisor {
namespace {

constexpr int kFailuresWithoutProgress = 3;

RestartDecision decide_for_job(const Failure& failure) {
  if (failure.verdict == judge::Kind::left || failure.refused) {
    return {.reason = "no restart will follow, since the fault lies in the script or its data"};
  }
  if (failure.failures_without_progress >= kFailuresWithoutProgress) {
    return {.reason = "no restart will follow, after " + std::to_string(kFailuresWithoutProgress) +
                      " failures with no progress"};
  }
  return {.restart = true, .reason = "restart " + std::to_string(failure.restarts + 1)};
}

}  // namespace

RestartDecision decide_restart(const RestartRules& rules, const Failure& failure) {
  const bool by_default = !rules.limit && !rules.observe && failure.failures_without_progress;
  const int limit = rules.limit.value_or(0);
  if ((limit == 0 && !by_default) || failure.signalled) {
    return {};
  }
  if (failure.verdict == judge::Kind::mismatch && !rules.observe) {
    return {.reason = "no restart will follow, since a mismatch would only happen again"};
  }
  if (by_default) {
    return decide_for_job(failure);
  }
  if (failure.restarts >= limit) {
    return {.reason = "no restart will follow, since --max-restarts is " + std::to_string(limit)};
  }
  return {.restart = true,
          .reason = "restart " + std::to_string(failure.restarts + 1) + " of " + std::to_string(limit)};
}

}  // namespace instep::supervisor
