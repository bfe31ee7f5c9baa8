#include "instep/supervisor/restart.hpp"

#include <gtest/gtest.h>

namespace instep::supervisor {
namespace {

using judge::Kind;

TEST(Restart, NothingIsRestartedOrSaidUnlessAskedFor) {
  for (const RestartRules rules : {RestartRules{}, RestartRules{.limit = 0}}) {
    const RestartDecision decision = decide_restart(rules, {.verdict = Kind::killed});
    EXPECT_FALSE(decision.restart);
    EXPECT_EQ(decision.reason, "");
  }
}

TEST(Restart, TheLimitCountsRestartsAndNotAttempts) {
  EXPECT_EQ(decide_restart({.limit = 2}, {.restarts = 1}).reason, "restart 2 of 2");
  EXPECT_TRUE(decide_restart({.limit = 2}, {.restarts = 1}).restart);
  EXPECT_FALSE(decide_restart({.limit = 2}, {.restarts = 2}).restart);
}

TEST(Restart, EveryVerdictButAMismatchIsRetried) {
  for (const Kind kind : {Kind::left, Kind::exception, Kind::killed, Kind::stalled, Kind::absent}) {
    EXPECT_TRUE(decide_restart({.limit = 1}, {.verdict = kind}).restart);
  }
  EXPECT_FALSE(decide_restart({.limit = 1}, {.verdict = Kind::mismatch}).restart);
}

TEST(Restart, AnObserversVerdictDecidesNothing) {
  EXPECT_TRUE(decide_restart({.limit = 1, .observe = true}, {.verdict = Kind::mismatch}).restart);
}

TEST(Restart, AJobThatWasToldToStopStaysStopped) {
  EXPECT_FALSE(decide_restart({.limit = 9}, {.verdict = Kind::killed, .signalled = true}).restart);
}

TEST(Restart, AJobRestartsUnaskedUntilThreeFailuresBringNoProgress) {
  for (const Kind kind : {Kind::exception, Kind::killed, Kind::stalled, Kind::absent}) {
    EXPECT_TRUE(
        decide_restart({}, {.verdict = kind, .restarts = 99, .failures_without_progress = 2}).restart);
    const RestartDecision last = decide_restart({}, {.verdict = kind, .failures_without_progress = 3});
    EXPECT_FALSE(last.restart);
    EXPECT_EQ(last.reason, "no restart will follow, after 3 failures with no progress");
  }
}

TEST(Restart, AJobIsNotRestartedForAFaultThatWouldComeAgain) {
  for (Failure failure : {Failure{.verdict = Kind::mismatch}, Failure{.verdict = Kind::left},
                          Failure{.verdict = Kind::exception, .refused = true}}) {
    failure.failures_without_progress = 0;
    EXPECT_FALSE(decide_restart({}, failure).restart);
    EXPECT_TRUE(decide_restart({}, failure).reason.starts_with("no restart will follow, since"));
  }
}

TEST(Restart, ALimitOverridesAJobsProgressEitherWay) {
  EXPECT_FALSE(decide_restart({.limit = 0}, {.failures_without_progress = 0}).restart);
  EXPECT_FALSE(decide_restart({.limit = 2}, {.restarts = 2, .failures_without_progress = 0}).restart);
  EXPECT_TRUE(decide_restart({.limit = 9}, {.restarts = 5, .failures_without_progress = 6}).restart);
}

TEST(Restart, AJobIsNotRestartedAfterASignalOrByAnObserver) {
  EXPECT_FALSE(decide_restart({}, {.signalled = true, .failures_without_progress = 0}).restart);
  EXPECT_FALSE(decide_restart({.observe = true}, {.failures_without_progress = 0}).restart);
}

}  // namespace
}  // namespace instep::supervisor
