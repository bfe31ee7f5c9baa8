// Which calls agree, and what is said of those that do not.

#include <gtest/gtest.h>

#include "judge/scenario.hpp"

namespace instep::judge {
namespace {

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
  To let a rank skip a batch, or have fewer, put the step inside `with job.step():`.
)");
}

TEST(Hints, BackwardPassesAreCountedAsTheyStoodAtTheMismatch) {
  EXPECT_TRUE(
      contains(hint(2, "0 all_reduce device gradients=1; 1 barrier device; 1 all_reduce device gradients=1"),
               "rank 1 ran 0"));
  EXPECT_TRUE(contains(hint(2, "0,1 all_reduce gradients=1; 0 all_reduce gradients=1; 1 barrier"), "unused"));
}

TEST(Hints, AFeatureThatHidesItsCallsGetsItsOwnRule) {
  EXPECT_EQ(hint(2, "0 barrier metric; 1 all_reduce gradients=1"),
            "Rank 1 is in its 1st backward pass; rank 0 ran 0, so it skipped one, has fewer batches, or is "
            "alone in this call.\nEvery rank must sync the same metrics in the same order, even if only one "
            "logs them.");
  const std::string both = hint(2, "0 all_gather fsdp; 1 barrier metric");
  EXPECT_TRUE(contains(both, "same metrics") && contains(both, "FSDP"));
  EXPECT_TRUE(contains(hint(2, "0 all_gather fsdp; 1 exits"), "FSDP"));
  const std::string cycle = hint(2, "0 send root=1 pipeline; 1 send root=0 pipeline");
  EXPECT_TRUE(contains(cycle, "microbatches") && !contains(cycle, "isend"));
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

}  // namespace
}  // namespace instep::judge
