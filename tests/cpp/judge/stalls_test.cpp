// Waits that prove nothing: notices and timeouts.

#include <gtest/gtest.h>

#include "judge/scenario.hpp"

namespace instep::judge {
namespace {

TEST(Stalls, TheEndOfTheChainGetsANoticeAndThenTheVerdict) {
  Scenario job(3);
  EXPECT_EQ(job.play("0 recv root=1; 1 recv root=2; +29s"), "none");
  EXPECT_EQ(job.play("+1s"), "notice of stalled, rank 2");
  EXPECT_EQ(job.play("+1769s"), "notice of stalled, rank 2");
  EXPECT_EQ(job.play("+1s"), "stalled, rank 2");
  EXPECT_EQ(job.printed(), R"(
instep: rank 2 has stalled, and kept rank 0 waiting for 30 min

  rank 0  recv bytes[0] from rank 1  train.py:10  code()
  rank 1  recv bytes[0] from rank 2  train.py:10  code()
  rank 2  idle                       train.py:99  code()
)");
}

TEST(Stalls, TheTimeoutCountsTimeWithoutProgress) {
  Scenario job(2);
  EXPECT_EQ(job.play("0 barrier; 1 works; +40min; 1 idles; +29min"), "notice of stalled, rank 1");
  EXPECT_EQ(job.play("+1min"), "stalled, rank 1");
}

TEST(Stalls, ARankThatMakesProgressIsWaitedForTenTimesAsLong) {
  Scenario job(2);
  EXPECT_EQ(job.play("0 barrier; 1 works; +299min"), "notice of stalled, rank 1");
  EXPECT_EQ(job.play("+1min"), "stalled, rank 1");
}

TEST(Stalls, SpinningOnAnUnfinishedDeviceCallIsNoProgress) {
  EXPECT_EQ(play(2, "group 0,1; 0 barrier device; 1 barrier device in=1; 0,1 works; +30min"), "mismatch");
}

TEST(Stalls, TheStallTimeoutReplacesTheGroupsAndZeroIsNever) {
  for (const auto& [timeout, expected] : {std::pair(5s, "stalled, rank 1"), std::pair(0s, "none")}) {
    Scenario job(2);
    job.policy = {.stall_notice = 1000min, .stall_timeout = timeout};
    EXPECT_EQ(job.play(timeout == 0s ? "0 barrier; +999min" : "0 barrier; +5s"), expected);
  }
}

TEST(Stalls, ATimeoutThatTheUserPassedIsLeftToTheRank) {
  EXPECT_EQ(Scenario(2, std::nullopt).play("0 barrier; +999min"), "notice of stalled, rank 1");
  Scenario job(2);
  EXPECT_EQ(job.play("0 barrier timeout=3600; +59min"), "notice of stalled, rank 1");
  EXPECT_EQ(job.play("0 expires; +5s"), "none");
  EXPECT_EQ(job.play("0 echoes; +1s"), "stalled, rank 1");
  EXPECT_EQ(job.said().summary, "rank 1 did not come before the timeout of rank 0 passed");
}

TEST(Stalls, ACallIsAwaitedOnceItsFutureIsTaken) {
  EXPECT_EQ(play(2, "0 barrier async; +999min"), "none");
  EXPECT_EQ(play(2, "0 barrier async; 0 takes_future; +30min"), "stalled, rank 1");
  EXPECT_EQ(play(2, "0 barrier device timeout=3600; +59min"), "notice of stalled, rank 1");
}

TEST(Stalls, ASendThatHasFinishedIsNotAwaitedWhileItsRecvLiesUnread) {
  EXPECT_EQ(play(2, "0 recv async root=-1; 1 send; 1 wakes; +999min"), "none");
}

TEST(Stalls, ARankInADebuggerIsNotStalled) {
  Scenario job(2);
  job.facts[1].threads[0].stack.push_back({"/lib/pdb.py", "interaction", 1});
  EXPECT_EQ(job.play("0 barrier; +999min"), "notice of stalled, rank 1");
}

TEST(Stalls, ARankThatHasNotJoinedIsAbsent) {
  Scenario job(2);
  job.known[1] = nullptr;
  EXPECT_EQ(job.play("0 init_process_group; +30min"), "absent, rank 1");
  EXPECT_EQ(job.said().ranks[1].doing, "has not joined");
}

TEST(Stalls, AGroupThatIsMadeWithARankOnAnotherHostHasATimeoutButNoCulprit) {
  Scenario job(2, kGroupTimeout, 1);
  job.known[1] = nullptr;
  EXPECT_EQ(job.play("0 new_group; +30min"), "stalled");
}

TEST(Stalls, AStuckLoaderWorkerIsNamed) {
  Scenario job(2);
  job.facts[1].threads[0].stack.push_back({"/lib/torch/utils/data/dataloader.py", "_try_get_data", 1});
  job.facts[1].children = {
      {77, {{"data.py", "__getitem__", 5}, {"/lib/torch/utils/data/_utils/fetch.py", "fetch", 1}}}};
  job.play("0 barrier; +30min");
  EXPECT_EQ(job.said().hint, "The loader worker of rank 1 (pid 77) is stuck at data.py:5.");
}

TEST(Stalls, TheWorkerAndTheSampleThatTheJournalShowsAreNamed) {
  Scenario job(2);
  job.facts[1].data_wait = {.worker = 78, .sample = 43};
  job.facts[1].children = {{77, {{"data.py", "__getitem__", 5}}}, {78, {{"data.py", "__getitem__", 6}}}};
  job.play("0 barrier; +30min");
  EXPECT_EQ(job.said().ranks[1].doing, "waits for data");
  EXPECT_EQ(job.said().hint, "The loader worker of rank 1 (pid 78) is stuck on sample 43 at data.py:6.");
}

TEST(Stalls, ARankStoppedInTheMiddleOfACallIsNamedAndNotItsPartner) {
  Scenario job(3);
  job.facts[2].stopped = true;
  EXPECT_EQ(job.play("group 1,2; 0 recv root=1; 1,2 barrier in=1; +30min"), "stalled, rank 2");
}

TEST(Stalls, ARankStoppedInTheMiddleOfDdpsCallIsNamedOnlyIfItsPartnerSleepsInBackward) {
  for (const bool in_backward : {true, false}) {
    Scenario job(2);
    job.play("0,1 all_reduce float32[9] async gradients=1; 0 works; +1s; 0 idles");
    job.facts[0].threads[0].blocked = true;
    job.facts[0].threads[0].stack[0].function = in_backward ? "_engine_run_backward" : "train";
    EXPECT_EQ(job.play("+1min"), "none");
    job.facts[1].stopped = true;
    EXPECT_EQ(job.play("+30min"), in_backward ? "stalled, rank 1" : "none");
  }
}

TEST(Stalls, ARankThatSleepsInACallWhichAllHaveMadeIsNotBlamed) {
  EXPECT_EQ(play(3, "group 1,2; 0 recv root=1; 1,2 barrier in=1; +30min"), "stalled");
}

TEST(Stalls, RanksThatAreBusyWithEachOtherMakeProgressForTheWholeChain) {
  Scenario job(4);
  job.play("group 0,1; group 2,3; 0 barrier in=1; 1 recv root=2; 2,3 works");
  for (int minute = 0; minute < 40; ++minute) {
    EXPECT_FALSE(job.play("2,3 barrier in=2; +1min; 2,3 wakes").starts_with("stalled")) << minute;
  }
}

TEST(Stalls, AWorldSizeGetsAHintOnlyIfTooFewProcessesExist) {
  EXPECT_TRUE(
      contains(hint_for_absence(4, 2, 1), "The world size is 4, but this command runs only 3 processes"));
  EXPECT_EQ(hint_for_absence(4, 2, 2), "");
}

TEST(Stalls, AListeningThreadGetsNoNoticeAndIsNoExcuse) {
  Scenario job(3);
  job.facts[1].threads.push_back(in_script(thread_id(1, 1)));
  EXPECT_EQ(job.play("1 recv root=2 thread=1; 2 works; +5min"), "none");
  EXPECT_EQ(job.play("0 recv root=1; +30min"), "stalled, rank 1");
}

TEST(Stalls, ACallInAGroupThatItsRankHasDestroyedIsNotAwaited) {
  EXPECT_EQ(play(2, "0 recv device root=1; 0,1 destroys; +999min"), "none");
}

}  // namespace
}  // namespace instep::judge
