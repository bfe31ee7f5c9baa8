// Ranks that raise, die or leave.

#include <gtest/gtest.h>

#include "judge/scenario.hpp"

namespace instep::judge {
namespace {

TEST(Endings, TheFirstCauseIsNamedAndNotItsEchoes) {
  Scenario job(3);
  EXPECT_EQ(job.play("0,2 barrier; 1 destroys unwinding; 0,2 fails; 0,2 echoes; 0 exits status=1; +1s"),
            "none");
  EXPECT_EQ(job.play("1 raises; +300ms"), "exception, rank 1");
  EXPECT_EQ(job.printed(), R"(
instep: rank 1 raised ValueError: bad batch

  ranks 0 and 2  barrier            train.py:10  code()
  rank 1         raised ValueError  train.py:50  code()
)");
}

TEST(Endings, AnExceptionOutranksTheMismatchOfItsFinallyBlock) {
  EXPECT_EQ(play(2, "0 gather; 1 barrier; 0,1 fails; 0 echoes; 1 raises first; +1s"), "exception, rank 1");
}

TEST(Endings, ADeathOutranksTheMismatchOfASurvivorsFinallyBlock) {
  EXPECT_EQ(play(4, "2,3 gather; 0 recv root=1; 1 dies signal=9; 0 fails; 0 barrier; +1s"), "killed, rank 1");
}

TEST(Endings, ARankThatCatchesTheEchoAndExitsIsNotBlamed) {
  EXPECT_EQ(play(2, "0 barrier; 1 exits; 0 fails; 0 exits status=1; +1s"), "left, rank 1");
}

TEST(Endings, RanksThatALauncherEndsAfterAnotherAreNotBlamed) {
  Scenario job(3);
  std::ranges::for_each(job.facts, [](RankFacts& facts) { facts.launched = false; });
  EXPECT_EQ(job.play("0 barrier; 1 exits status=1; +100ms; 2 dies signal=15; +1s"), "left, rank 1");
}

TEST(Endings, AWorkerThatIsDismissedAfterItsWorkIsNoFault) {
  Scenario job(3);
  job.facts[2].launched = false;
  EXPECT_EQ(job.play("group 0,1; 2 dies signal=15; +1s; 0,1 barrier in=1; +1s"), "none");
  EXPECT_EQ(job.play("1 wakes; 0 recv root=-1; +1s"), "none");
  EXPECT_EQ(job.play("0 barrier; +1s"), "killed, rank 2");
}

TEST(Endings, AKillForLackOfMemorySaysSo) {
  Scenario job(2);
  job.play("0 barrier; 1 dies signal=9");
  job.facts[1].ending->out_of_memory = true;
  job.facts[1].resident_bytes = std::uint64_t{700} << 20U;
  job.play("+300ms");
  EXPECT_EQ(job.printed(), R"(
instep: rank 1 was killed by SIGKILL

  rank 0  barrier            train.py:10  code()
  rank 1  killed by SIGKILL

  The kernel killed it because memory ran out. It last held 700 MiB.
)");
}

TEST(Endings, ARankMayFinishEarlyUnlessItIsNeeded) {
  Scenario job(3);
  EXPECT_EQ(job.play("group 0,1; 0 recv async root=2; 2 exits; 0 barrier in=1; +5s"), "none");
  EXPECT_EQ(job.play("1 barrier in=1; 0,1 wakes; 1 barrier; +300ms"), "left, rank 2");
  EXPECT_EQ(job.said().summary, "rank 2 left while rank 1 still needs it (default group, call 1)");
}

TEST(Endings, ARankThatLeavesWithoutWaitingForItsSendIsNamed) {
  EXPECT_EQ(play(3, "1 send async; 1,2 exits; 0 recv root=1; 0 fails; 0 echoes; +3s"), "left, rank 1");
}

TEST(Endings, ADevicesSendToARankThatHasLeftIsProofAndItsRecvIsNot) {
  EXPECT_EQ(play(2, "0 send device root=1; 1 exits; +1s"), "left, rank 1");
  EXPECT_EQ(play(2, "0 recv device root=1; 1 exits; +1s"), "none");
}

TEST(Endings, AListenersFailureCountsOnlyIfItsRankGivesUp) {
  const std::string start = "0 recv root=1 thread=1; 1 exits; 0 fails thread=1;";
  EXPECT_EQ(play(3, start + "0 exits; +5s"), "none");
  EXPECT_EQ(play(3, start + "0 exits status=1; +1s"), "left, rank 1");
  EXPECT_EQ(play(3, start + "2 recv root=0; 0 destroys; +1s"), "left, rank 1");
}

TEST(Endings, ARecvFromAnyRankIsStrandedOnlyWhenAllHaveLeft) {
  Scenario job(3);
  EXPECT_EQ(job.play("0 recv root=-1; 1 exits; +5s"), "none");
  EXPECT_EQ(job.play("2 exits; +1s"), "left");
}

}  // namespace
}  // namespace instep::judge
