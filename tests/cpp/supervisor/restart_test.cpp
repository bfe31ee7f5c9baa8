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

}  // namespace
}  // namespace instep::supervisor
