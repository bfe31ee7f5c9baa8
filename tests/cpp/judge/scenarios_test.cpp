// From journals to printed verdicts. The language of the scenarios is in scenario.hpp.

#include <gtest/gtest.h>

#include "judge/scenario.hpp"

namespace instep::judge {
namespace {

std::string play(int size, const std::string& script) { return Scenario(size).play(script); }

std::string hint(int size, const std::string& script) {
  Scenario job(size);
  job.play(script + "; +1s");
  return job.said().hint;
}

bool contains(const std::string& text, const char* part) { return text.find(part) != std::string::npos; }

TEST(Matching, EachOperationHasItsOwnTermsOfAgreement) {
  const std::vector<std::array<std::string, 3>> table{
      {"all_reduce float32[8]", "all_reduce float32[8] line=70", "none"},
      {"all_reduce float32[8]", "all_reduce float32[9]", "mismatch"},
      {"all_reduce float32[8]", "all_reduce int32[8]", "mismatch"},
      {"all_reduce float32[8]", "all_reduce float32[8] max", "mismatch"},
      {"all_reduce float32[8]", "all_gather float32[8]", "mismatch"},
      {"reduce float32[8]", "reduce float64[4]", "mismatch"},
      {"reduce float32[8]", "reduce float32[8] root=1", "mismatch"},
      {"reduce_scatter float32[8]", "reduce_scatter int32[8]", "mismatch"},
      {"broadcast float32[8]", "broadcast float64[4]", "warning"},
      {"broadcast float32[8]", "broadcast float64[8]", "mismatch"},
      {"broadcast float32[8]", "broadcast float32[8] root=1", "mismatch"},
      {"broadcast float32[0]", "broadcast int64[0]", "none"},
      {"gather float32[8]", "gather int32[8]", "warning"},
      {"scatter float32[8]", "scatter uint8[32]", "warning"},
      {"all_gather float32[8]", "all_gather int32[8]", "warning"},
      {"all_gather int8[8] uneven parts=3", "all_gather int8[8] uneven parts=3", "none"},
      {"all_gather int8[8] uneven parts=3", "all_gather int8[8] uneven parts=4", "mismatch"},
      {"all_to_all int8[8]", "all_to_all int8[4]", "mismatch"},
      {"all_to_all int8[8] uneven parts=5", "all_to_all int8[4] parts=-5", "none"},
      {"all_to_all int8[8] uneven parts=5", "all_to_all int8[8] uneven parts=5", "mismatch"},
      {"barrier", "monitored_barrier", "mismatch"},
      {"send float32[4] root=1", "recv float32[8]", "none"},
      {"send float32[4] root=1", "recv int32[4]", "warning"},
      {"send float32[8] root=1", "recv float32[4]", "mismatch"},
  };
  for (const auto& [first, second, expected] : table) {
    Scenario job(2);
    const std::string outcome = job.play("0 " + first + "; 1 " + second + "; +1s");
    EXPECT_EQ(outcome == "none" && !job.ledger.take_warnings().empty() ? "warning" : outcome, expected)
        << first << " against " << second;
  }
}

TEST(Matching, ALineWarnsOfAnotherDtypeOnce) {
  Scenario job(2);
  job.play("0 broadcast float32[2]; 1 broadcast int64[1]; 0 broadcast float32[2]; 1 broadcast int64[1]");
  const auto warnings = job.ledger.take_warnings();
  ASSERT_EQ(warnings.size(), 1U);
  EXPECT_EQ(job.printed(describe_warning(job.ledger, job.known, warnings[0])), R"(
instep: warning: ranks 0 and 1 exchange bytes under different dtypes

  rank 0  broadcast float32[2] from rank 0  train.py:10  code()
  rank 1  broadcast int64[1] from rank 0    train.py:10  code()

  The bytes are copied as they are, and not converted.
)");
}

TEST(Matching, CollectivesAreNumberedPerGroupAndLane) {
  Scenario job(2);
  EXPECT_EQ(job.play(R"(group 0,1
      0 barrier async; 0 gather async in=1; 0 reduce device
      1 reduce device; 1 gather async in=1; 1 barrier async; +1s)"),
            "none");
  EXPECT_EQ(job.play("0 barrier in=1; 1 reduce in=1; +1s"), "mismatch");
  EXPECT_EQ(job.said().summary,
            "ranks 0 and 1 are in different collectives (group 1 of ranks 0 and 1, call 2)");
}

TEST(Matching, MessagesArePairedPerPeerTagAndDevice) {
  const std::string sends = "1 send int8[9] async tag=1; 1 send int8[2] async; 2 send int8[5] async;";
  EXPECT_EQ(
      play(3,
           sends +
               "0 recv int8[5] async root=2; 0 recv int8[2] async root=1; 0 recv int8[9] root=1 tag=1; +1s"),
      "none");
  EXPECT_EQ(play(3, sends + "0 recv int8[2] root=1 tag=1; +1s"), "mismatch");
  EXPECT_EQ(play(2,
                 "1 send int8[9] device; 1 send int8[2] async; 0 recv int8[2] async root=1; 0 recv int8[9] "
                 "device root=1; +1s"),
            "none");
}

TEST(Matching, ARecvFromAnyRankMeetsTheSendThatTheTransportChose) {
  const std::string start = "1,2 send int8[2] async; 1 send int8[9] async; 0 recv int8[2] root=-1;";
  EXPECT_EQ(play(3, start + "0 received root=2; 0 recv int8[2] root=1; +1s"), "none");
  EXPECT_EQ(play(3, start + "0 received root=1; 0 recv int8[2] root=1; +1s"), "mismatch");
}

TEST(Matching, AGroupWhoseBackendRefusedACallIsNoLongerCompared) {
  EXPECT_EQ(play(2, "0 gather async; 0 withdraws; 0,1 barrier; +1s"), "none");
}

TEST(Mismatch, OthersGetAMomentToArriveAndShowTheMinority) {
  Scenario job(4);
  EXPECT_EQ(job.play("3 barrier; +5s; 1 all_reduce float32[9] line=30; +250ms"), "none");
  EXPECT_TRUE(job.opinion.pending);
  EXPECT_EQ(job.play("0,2 barrier; +50ms"), "mismatch, rank 1");
  EXPECT_EQ(job.printed(), R"(
instep: ranks 0-3 are in different collectives (default group, call 1)

  ranks 0, 2 and 3  barrier                train.py:10  code()
  rank 1            all_reduce float32[9]  train.py:30  code()
)");
}

TEST(Mismatch, NobodyIsBlamedWhileLateRanksCouldTipTheBalance) {
  EXPECT_EQ(play(5, "0,1 barrier; 2 gather; +300ms"), "mismatch");
  EXPECT_EQ(play(5, "0-2 barrier; 3 gather; +300ms"), "mismatch, rank 3");
}

TEST(Mismatch, ItOutranksTheCrashThatItCaused) {
  EXPECT_EQ(play(3, "0,1 all_reduce int8[1]; 0 dies signal=6; +100ms; 2 all_reduce int8[2]; +1s"),
            "mismatch, rank 2");
}

TEST(Mismatch, ASkippedBackwardPassIsCounted) {
  Scenario job(2);
  job.play(
      "0,1 all_reduce float32[9] gradients=9; 0 all_reduce float32[9] gradients=10 line=21; 1 barrier "
      "line=24; +1s");
  EXPECT_EQ(job.printed(), R"(
instep: ranks 0 and 1 are in different collectives (default group, call 2)

  rank 0  all_reduce float32[9], DDP gradients  train.py:21  loss.backward()
  rank 1  barrier                               train.py:24  code()

  Rank 0 is in its 10th backward pass; rank 1 ran 9, so it skipped one, has fewer batches, or is alone in calling this barrier.
  Every rank must run the same number of backward passes; for uneven data, use `with model.join():`.
)");
}

TEST(Hints, BackwardPassesAreCountedAsTheyStoodAtTheMismatch) {
  EXPECT_TRUE(
      contains(hint(2, "0 all_reduce device gradients=1; 1 barrier device; 1 all_reduce device gradients=1"),
               "rank 1 ran 0"));
  EXPECT_TRUE(contains(hint(2, "0,1 all_reduce gradients=1; 0 all_reduce gradients=1; 1 barrier"), "unused"));
}

TEST(Hints, NoneIsGivenWithoutEvidence) {
  EXPECT_EQ(hint(2, "0 all_reduce gradients=7; 1 barrier"), "");
  EXPECT_EQ(hint(2, "0,1 all_reduce gradients=1; 0 all_reduce gradients=1; 1 exits"), "");
  EXPECT_TRUE(
      contains(hint(2, "0,1 all_reduce gradients=1; 0 all_reduce gradients=2; 1 exits"), "fewer batches"));
  EXPECT_EQ(hint(2, "0 all_reduce int8[1]; 1 all_reduce int8[2] line=11"), "");
  EXPECT_TRUE(contains(hint(2, "0 all_reduce int8[1]; 1 all_reduce int8[2]"), "numbers of elements"));
  EXPECT_EQ(hint(3, "0 recv root=1; 1 recv root=0; 2 new_group"), "");
}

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

TEST(Stalls, AStuckLoaderWorkerIsNamed) {
  Scenario job(2);
  job.facts[1].threads[0].stack.push_back({"/lib/torch/utils/data/dataloader.py", "_try_get_data", 1});
  job.facts[1].children = {
      {77, {{"data.py", "__getitem__", 5}, {"/lib/torch/utils/data/_utils/fetch.py", "fetch", 1}}}};
  job.play("0 barrier; +30min");
  EXPECT_EQ(job.said().hint, "The loader worker of rank 1 (pid 77) is stuck at data.py:5.");
}

TEST(Stalls, ARankStoppedInTheMiddleOfACallIsNamedAndNotItsPartner) {
  Scenario job(3);
  job.facts[2].stopped = true;
  EXPECT_EQ(job.play("group 1,2; 0 recv root=1; 1,2 barrier in=1; +30min"), "stalled, rank 2");
}

TEST(Stalls, ARankThatSleepsInACallWhichAllHaveMadeIsNotBlamed) {
  EXPECT_EQ(play(3, "group 1,2; 0 recv root=1; 1,2 barrier in=1; +30min"), "stalled");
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

TEST(Printing, AThousandRanksFitInTwentyFiveLinesThatShowTheCulprit) {
  Scenario job(1000);
  for (Rank rank = 0; rank < 999; ++rank) {
    job.play(std::to_string(rank) + " barrier async line=" + std::to_string(100 + rank));
  }
  EXPECT_EQ(job.play("999 gather; +300ms"), "mismatch, rank 999");
  Verdict verdict = job.said();
  verdict.summary += std::string(40, '\n');
  verdict.hint = std::string(40, '\n');
  const std::string text = format(
      verdict, [](const std::string& file, int) { return std::pair(file, "a\nb"); }, "c\nd");
  EXPECT_LE(std::ranges::count(text, '\n'), 25);
  EXPECT_TRUE(contains(text, "rank 999  gather"));
  EXPECT_TRUE(contains(text, "and 988 more ranks"));
}

TEST(Printing, ListsOfRanksAreShort) {
  EXPECT_EQ(name_ranks({0, 1, 2, 3, 7, 9}), "ranks 0-3, 7 and 9");
  EXPECT_EQ(name_ranks({0, 2, 4, 6, 8, 10, 12}), "ranks 0, 2, 4, 6, 8 and 2 more");
}

TEST(Printing, EscapeCodesAreMadeHarmlessInEveryPart) {
  const std::string nasty = "\x1b[2J\r\a\x9b\xc2\x9b";
  const Verdict verdict{.summary = nasty, .hint = nasty, .ranks = {{0, nasty, nasty, 1}}};
  const std::string text = format(
      verdict, [&](const std::string& file, int) { return std::pair(file, nasty); }, nasty);
  EXPECT_EQ(text.find_first_of("\x1b\r\a\x9b"), std::string::npos) << text;
}

TEST(Printing, TextIsCutBetweenCharactersAndStaysUtf8) {
  EXPECT_EQ(printable("größe 大小", 7), "größe 大...");
  EXPECT_EQ(printable("\xc2z\xe0\x80\x9b\xe5", 9), "?z????");
  EXPECT_EQ(printable(std::string(999, '\x80'), 2), "??...");
}

std::size_t kept_by(const Ledger& ledger) {
  std::size_t kept = 0;
  for (const auto& [id, group] : ledger.groups()) {
    kept += 1 + group.mailboxes.size() + group.paired.size();
    Group::each_entry(group, [&](const Entry&) { ++kept; });
  }
  for (Rank rank = 0; rank < ledger.size(); ++rank) {
    kept += ledger.rank(rank).waits.size() + ledger.rank(rank).open_calls;
  }
  return kept;
}

TEST(Memory, ItStaysFlatOverManyCallsTagsAndThreads) {
  Scenario job(2);
  std::size_t early = 0;
  for (int turn = 1; turn <= 1000; ++turn) {
    const std::string own = " tag=" + std::to_string(turn) + " thread=" + std::to_string(10 * turn) + ";";
    job.play("0,1 all_reduce async; 0 send root=1" + own + "1 recv root=-1" + own + "1 received" + own +
             "0 wakes" + own);
    early = turn == 100 ? kept_by(job.ledger) : early;
  }
  EXPECT_EQ(kept_by(job.ledger), early);
}

TEST(Memory, DestroyedGroupsAreForgottenWithTheirUnansweredReceives) {
  Scenario job(2);
  std::size_t early = 0;
  for (int group = 1; group <= 500; ++group) {
    const std::string in = " in=" + std::to_string(group) + ";";
    job.play("group 0,1; 0,1 barrier async" + in + (group % 2 == 0 ? "0 recv async root=1" + in : "") +
             "0,1 destroys" + in);
    job.now += 1s;
    early = group == 50 ? kept_by(job.ledger) : early;
  }
  EXPECT_EQ(kept_by(job.ledger), early);
}

TEST(Memory, CallsThatWaitForRanksOnOtherHostsNeverFillTheJournal) {
  Host host(2);
  host.ledger.join(0);
  for (std::size_t call = 0; call < Ledger::kMaxOpenCalls; ++call) {
    host.ledger.apply(0, Serial{call}, {.group = kDefaultGroup}, host.now);
  }
  EXPECT_EQ(kept_by(host.ledger), 1U);
}

}  // namespace
}  // namespace instep::judge
