// Calls that a device has not finished, and the errors of its backend.

#include <gtest/gtest.h>

#include "judge/scenario.hpp"

namespace instep::judge {
namespace {

TEST(Devices, ACallThatAllHaveMadeAndThatNeverFinishesIsStalledThoughTheRanksSpin) {
  Scenario job(2);
  EXPECT_EQ(job.play("0,1 all_reduce float32[4] device line=21; 0,1 lags; 0,1 works; +29min"),
            "notice of stalled");
  EXPECT_EQ(job.play("+1min"), "stalled");
  EXPECT_EQ(job.printed(), R"(
instep: a call that all ranks have made has not finished in 30 min (default group)

  ranks 0 and 1  all_reduce float32[4]  train.py:21  loss.backward()
)");
}

TEST(Devices, ABarrierThatNeverFinishesIsStalledThoughTheRanksSpin) {
  EXPECT_EQ(play(2, "0,1 barrier device; 0,1 waits; 0,1 lags; 0,1 works; +30min"), "stalled");
}

TEST(Devices, BarriersThatWaitForEachOtherAreProof) {
  const std::string first = "0 barrier device; 0 waits; 0 lags;";
  const std::string second = "1 barrier device in=1; 1 waits in=1; 1 lags in=1;";
  EXPECT_EQ(play(2, "group 0,1;" + first + second + "0,1 works; +1s"), "mismatch");
}

TEST(Devices, StreamsThatWaitForEachOtherGetANoticeAtOnceAndAsynchronousCallsDoNot) {
  const auto cycle = [](const std::string& form) {
    return play(2, "group 0,1; 0 reduce device" + form + "; 0 lags; 1 reduce device in=1" + form +
                       "; 1 lags in=1; +300ms");
  };
  EXPECT_EQ(cycle(""), "notice of mismatch");
  EXPECT_EQ(cycle(" async"), "none");
}

TEST(Devices, ACallThatHasFinishedIsForgotten) {
  EXPECT_EQ(play(2, "0,1 all_reduce device; 0,1 lags; +5s; 0,1 catches_up; +999min"), "none");
}

TEST(Devices, AMemberThatIsStoppedIsNamed) {
  Scenario job(2);
  job.facts[1].stopped = true;
  EXPECT_EQ(job.play("0,1 all_reduce device; 0 lags; +30min"), "stalled, rank 1");
}

TEST(Devices, ACallThatWaitedLongForAWorkingRankGetsItsTimeToRun) {
  Scenario job(2);
  EXPECT_EQ(job.play("0 all_reduce device; 0 lags; 0,1 works; +100min"), "notice of stalled, rank 1");
  EXPECT_EQ(job.play("1 all_reduce device; +5s"), "none");
}

TEST(Devices, ACallQueuedBehindOneThatAwaitsAWorkingRankSharesItsPatience) {
  Scenario job(3);
  job.play(
      "group 0,2; group 0,1; 0 all_reduce device in=1; 0 lags in=1; 0,1 all_reduce device in=2; 0,1 lags "
      "in=2");
  EXPECT_EQ(job.play("0-2 works; +100min"), "notice of stalled, rank 2");
  EXPECT_EQ(job.play("2 all_reduce device in=1; +5s"), "none");
}

TEST(Devices, RanksWhoseCallsAreSlowButFinishMakeProgress) {
  Scenario job(3);
  job.play("group 1,2; 0 barrier device; 0 lags; 0-2 works");
  for (int minute = 0; minute < 40; ++minute) {
    EXPECT_FALSE(job.play("1,2 all_reduce device in=1; 1,2 lags in=1; +1min").starts_with("stalled"))
        << minute;
  }
}

TEST(Devices, ARankThatNeverJoinsALazyGroupIsAbsent) {
  EXPECT_EQ(Scenario(2, kGroupTimeout, 1).play("0 all_reduce device; 0 lags; +30min"), "absent, rank 1");
}

TEST(Devices, WithARankOnAnotherHostOnlyAnUnfinishedCallIsJudgedAndNobodyIsBlamed) {
  Scenario job(2, kGroupTimeout, 1);
  job.known[1] = nullptr;
  EXPECT_EQ(job.play("0 all_reduce device; +999min"), "none");
  EXPECT_EQ(job.play("0 all_reduce device; 0 lags; 0 works; +30min"), "stalled");
  EXPECT_EQ(job.said().hint, "instep cannot see rank 1 on this host.");
}

TEST(Devices, AnAsynchronousErrorIsReportedAtTheLineOfItsCall) {
  Scenario job(2);
  EXPECT_EQ(job.play("0,1 all_reduce int8[1] device line=21; 1 breaks; +2s"), "exception, rank 1");
  EXPECT_EQ(job.said().summary, "NCCL reported an asynchronous error on rank 1 (default group)");
  EXPECT_EQ(job.said().ranks[1].line, 21);
}

TEST(Devices, TheDeathThatCausedAnErrorOutranksIt) {
  EXPECT_EQ(play(2, "0,1 all_reduce device; 0 breaks; +1s; 1 dies signal=9; +5s"), "killed, rank 1");
}

TEST(Devices, AProgramMayCatchAnErrorAndDestroyTheGroup) {
  EXPECT_EQ(play(2, "group 0,1; 0,1 all_reduce device in=1; 0,1 breaks in=1; +1s; 0,1 destroys in=1; +5s"),
            "none");
}

TEST(Devices, ATimeoutThatTheUserSetBlamesTheAwaitedRank) {
  Scenario job(2, std::nullopt);
  EXPECT_EQ(job.play("0 all_reduce device timeout=5; 0 lags; +5s; 0 times_out; +2s"), "stalled, rank 1");
  EXPECT_EQ(job.said().summary, "rank 1 did not come before the timeout of rank 0 passed (default group)");
}

}  // namespace
}  // namespace instep::judge
