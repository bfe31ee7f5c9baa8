// Ranks that wait for each other, and when that is proof.

#include <gtest/gtest.h>

#include "judge/scenario.hpp"

namespace instep::judge {
namespace {

const std::string kBothSend = "0 send root=1; 1 send root=0;";

TEST(Cycles, RanksThatWaitForEachOtherAreProof) {
  Scenario job(3);
  EXPECT_EQ(job.play(kBothSend + "2 barrier; +250ms"), "none");
  EXPECT_EQ(job.play("+50ms"), "mismatch");
  EXPECT_EQ(job.printed(), R"(
instep: ranks 0 and 1 wait for each other

  rank 0  send bytes[0] to rank 1  train.py:10  code()
  rank 1  send bytes[0] to rank 0  train.py:10  code()
  rank 2  barrier                  train.py:10  code()

  A send waits for its recv, and every one of these ranks sends first. Use isend, or batch_isend_irecv.
)");
}

TEST(Cycles, ARankIsBlamedOnlyIfItAloneCanBeWrong) {
  EXPECT_EQ(play(4, "0 recv root=1; 1-3 barrier; +1s"), "mismatch");
  EXPECT_EQ(play(4, "group 0-3; 2 barrier in=1; 0,1,3 barrier; +1s"), "mismatch, rank 2");
  EXPECT_EQ(play(5, "group 0-4; 0,1 barrier in=1; 2-4 barrier; +1s"), "mismatch, ranks 0 and 1");
}

TEST(Cycles, GroupsMadeInAnotherOrderAreExplained) {
  EXPECT_TRUE(contains(hint(3, "group 0,1; group 0-2; 0 new_group in=1; 1,2 new_group in=2"), "same order"));
}

TEST(Cycles, AnotherThreadPutsTheVerdictOffUntilTheStallTimeout) {
  Scenario job(2);
  job.facts[1].threads.push_back(in_script(thread_id(1, 1)));
  EXPECT_EQ(job.play(kBothSend + "+300ms"), "notice of mismatch");
  EXPECT_TRUE(contains(job.said().hint, "Another thread of rank 1"));
  EXPECT_EQ(job.play("+29min"), "notice of mismatch");
  EXPECT_EQ(job.play("+1min"), "mismatch");
}

TEST(Cycles, ThreadsThatCannotMakeTheCallDoNotCount) {
  Scenario job(2);
  job.facts[0].threads.push_back({7, {{"/lib/site-packages/tqdm/_monitor.py", "run", 1}}});
  job.facts[1].threads.push_back(joining(8));
  EXPECT_EQ(job.play(kBothSend + "+300ms"), "mismatch");
}

TEST(Cycles, ThreadsThatCannotBeReadAreNoProof) {
  Scenario job(2);
  job.facts[1].threads.clear();
  EXPECT_EQ(job.play(kBothSend + "+1s"), "notice of mismatch");
}

TEST(Cycles, AWaitWithATimeoutOfUnderAMinuteIsNoProof) {
  EXPECT_EQ(play(2, "0 recv root=1 timeout=59; 1 recv root=0; +1s"), "notice of mismatch");
  EXPECT_EQ(play(2, "0 recv root=1 timeout=60; 1 recv root=0; +1s"), "mismatch");
}

TEST(Cycles, AWaitThatFollowsACaughtTimeoutCounts) {
  EXPECT_EQ(play(2, "0 barrier timeout=1; 1 recv root=0; 0 fails; 0 waits; +1s"), "mismatch");
}

TEST(Cycles, ACollectiveUnderWayMayStillRunACallback) {
  Scenario job(3);
  EXPECT_EQ(job.play("0,1 barrier async; 0 takes_future;" + kBothSend + "+1s"), "none");
  EXPECT_EQ(job.play("2 barrier; +1s"), "mismatch");
}

TEST(Cycles, CallsOnADeviceMayRunAheadOfTheirWaits) {
  Scenario job(2);
  EXPECT_EQ(job.play("group 0,1; 0 barrier device; 1 barrier device in=1; +29s"), "none");
  EXPECT_EQ(job.play("+1s"), "notice of mismatch");
  EXPECT_EQ(job.play("+30min"), "mismatch");
}

void hold(Scenario& job, Rank rank) {
  job.facts[rank].held_thread = job.facts[rank].pid;
  job.facts[rank].held_since = job.now;
}

TEST(FullJournal, ItsWaitIsSeen) {
  Scenario job(2);
  EXPECT_EQ(job.play("0 barrier async; 1 recv root=0; +1s"), "none");
  hold(job, 0);
  EXPECT_EQ(job.play("+1s"), "mismatch");
  EXPECT_EQ(job.said().ranks[0].doing, "has too many calls open, first barrier");
}

TEST(FullJournal, ItIsNoCycleWhileAThirdRankCanMakeRoom) {
  Scenario job(3);
  job.play("0 barrier async; 0 send async root=2; 1 recv root=0");
  hold(job, 0);
  EXPECT_EQ(job.play("+1s"), "none");
}

}  // namespace
}  // namespace instep::judge
