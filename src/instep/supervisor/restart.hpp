// Decides whether a failed attempt is followed by another. It does no I/O, and reads no clock.
#pragma once

#include <optional>
#include <string>

#include "instep/judge/verdict.hpp"

namespace instep::supervisor {

struct RestartRules {
  std::optional<int> limit;  // --max-restarts, where the user gave it
  bool observe = false;      // verdicts then decide nothing
};

struct Failure {
  std::optional<judge::Kind> verdict;
  int restarts = 0;        // so far
  bool signalled = false;  // the user has asked the job to stop
  // Set where the ranks have made a Job, which loses nothing by a restart. It counts this failure.
  std::optional<int> failures_without_progress;
  bool refused = false;  // the Job itself has said that it cannot go on
};

struct RestartDecision {
  bool restart = false;
  std::string reason;  // for the user; empty where nobody expects a restart
};

RestartDecision decide_restart(const RestartRules& rules, const Failure& failure);

}  // namespace instep::supervisor
