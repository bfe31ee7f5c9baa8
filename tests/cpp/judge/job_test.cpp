// Ranks in a Job's loop. Its own calls are in group 1.

#include <gtest/gtest.h>

#include "judge/scenario.hpp"

namespace instep::judge {
namespace {

const std::string kTeam = "group 0,1;";
const std::string kBreak = "No rank may leave a Job's loop alone: in place of `break`, call job.stop().";

TEST(Job, ARankThatAwaitsItsStepsDecisionWillDrainThatStepsCalls) {
  EXPECT_EQ(play(2, kTeam + "0 all_reduce float32[9] in_step; 1 agreement in=1; +5s"), "none");
}

TEST(Job, ItWillNotDrainACallOutsideTheStep) {
  EXPECT_EQ(play(2, kTeam + "0 all_reduce float32[9]; 1 agreement in=1; +5s"), "mismatch");
}

TEST(Job, ARankThatHasEndedDrainsNothing) {
  EXPECT_EQ(play(2, kTeam + "0 all_reduce float32[9] in_step; 1 agreement in=1; 1 dies signal=9; +5s"),
            "killed, rank 1");
}

TEST(Job, ARankThatPassesTheBlockByIsToldOfSkip) {
  EXPECT_TRUE(contains(hint(2, kTeam + "0 all_reduce float32[9] in_step; 1 next_batch in=1"), "step.skip()"));
}

TEST(Job, ARankThatLeavesEitherLoopIsToldOfStop) {
  for (const char* stays : {"0 all_reduce float32[9] in_step;", "0 next_batch in=1;", "0 next_epoch in=1;"}) {
    for (const char* leaves : {"1 barrier", "1 exits"}) {
      EXPECT_EQ(hint(2, kTeam + stays + leaves), kBreak) << stays << leaves;
    }
  }
  EXPECT_EQ(hint(2, kTeam + "0 next_batch in=1; 1 next_epoch in=1"), kBreak);
}

TEST(Job, ACallThatOnlyOneRankMakesIsNamed) {
  EXPECT_EQ(hint(2, kTeam + "0 job.metrics in=1; 1 barrier"), "Every rank must call job.metrics.");
  EXPECT_EQ(hint(2, kTeam + "0 job.once in=1; 1 next_epoch in=1"),
            "Every rank must call job.once. " + kBreak);
}

TEST(Job, AMismatchInsideAStepKeepsItsOwnHint) {
  const std::string calls = "0 all_reduce float32[9] in_step; 1 all_reduce float32[8] in_step";
  EXPECT_EQ(hint(2, kTeam + calls), hint(2, "0 all_reduce float32[9]; 1 all_reduce float32[8]"));
}

std::string play_with(const Policy& policy, const std::string& script) {
  Scenario job(2);
  job.policy = policy;
  return job.play(kTeam + script);
}

TEST(Job, ARankThatKeepsAStepWaitingHasStalledAfterTheStepTimeout) {
  for (const std::string wait :
       {"0 all_reduce float32[9] in_step;", "0 agreement in=1;", "0 next_batch in=1;"}) {
    EXPECT_EQ(play_with({.step_timeout = 60s}, wait + "+59s"), "notice of stalled, rank 1") << wait;
    EXPECT_EQ(play_with({.step_timeout = 60s}, wait + "+60s"), "stalled, rank 1") << wait;
  }
}

TEST(Job, ARankStoppedInTheMiddleOfDdpsCallHasStalledAfterTheStepTimeout) {
  Scenario job(2);
  job.policy = {.step_timeout = 60s};
  job.play("0,1 all_reduce float32[9] async gradients=1 in_step; 0 works; +1s; 0 idles");
  job.facts[0].threads[0].blocked = true;
  job.facts[0].threads[0].stack[0].function = "_engine_run_backward";
  job.facts[1].stopped = true;
  EXPECT_EQ(job.play("+50s"), "notice of stalled, rank 1");
  EXPECT_EQ(job.play("+11s"), "stalled, rank 1");
}

TEST(Job, TheStepTimeoutCountsTimeWithoutProgress) {
  const std::string script = "0 agreement in=1; 1 works; +20min; 1 idles;";
  EXPECT_EQ(play_with({.step_timeout = 60s}, script + "+59s"), "notice of stalled, rank 1");
  EXPECT_EQ(play_with({.step_timeout = 60s}, script + "+60s"), "stalled, rank 1");
}

TEST(Job, TheStepTimeoutDoesNotWaitForALateNotice) {
  EXPECT_EQ(play_with({.stall_notice = 10min, .step_timeout = 60s}, "0 agreement in=1; +60s"),
            "stalled, rank 1");
}

TEST(Job, AWaitOutsideTheStepsOrUnderTheUsersStallTimeoutHasNoStepTimeout) {
  for (const std::string wait : {"0 barrier;", "0 job.once in=1;", "0 next_epoch in=1;"}) {
    EXPECT_EQ(play_with({.step_timeout = 60s}, wait + "+29min"), "notice of stalled, rank 1") << wait;
  }
  EXPECT_EQ(play_with({.stall_timeout = 10min, .step_timeout = 60s}, "0 agreement in=1; +9min"),
            "notice of stalled, rank 1");
}

}  // namespace
}  // namespace instep::judge
