// What the supervisor makes of a Job's progress, over several attempts.

#include "instep/supervisor/jobs.hpp"

#include <gtest/gtest.h>
#include <unistd.h>

#include "instep/os/shared_memory.hpp"

namespace instep::supervisor {
namespace {

using namespace std::chrono_literals;

class JobOfOneRank : public testing::Test {
 protected:
  JobOfOneRank() { start(0); }

  void start(int restored) {
    ranks = {std::make_shared<Process>(getpid())};
    jobs.emplace(vault).join(ranks[0], {});
    ranks[0]->reached = journal::kFirstReach + restored;
    jobs->tend(now);
  }

  void commit_steps(int count, os::Duration each = 1s) {
    for (; count > 0; --count) {
      jobs->tend(now += each / 2);
      ++ranks[0]->reached;
      jobs->tend(now += each / 2);
    }
  }

  // Returns the count that the decision on this restart has.
  int restart(int restored, bool stalled = false) {
    jobs->begin_hand_over(ranks, stalled, now);
    const int failures = vault.failures_without_progress();
    vault.next_attempt();
    start(restored);
    return failures;
  }

  [[nodiscard]] std::optional<os::Duration> step_timeout() const { return jobs->step_timeout(ranks); }

  Vault vault;
  std::optional<Jobs> jobs;
  std::vector<std::shared_ptr<Process>> ranks;
  os::Time now{};
};

TEST_F(JobOfOneRank, AStepHasAMinuteOrTwentyTimesTheSlowestButTheFirstHasTheFullTimeout) {
  EXPECT_EQ(step_timeout(), std::nullopt);
  commit_steps(1, 2s);
  EXPECT_EQ(step_timeout(), 60s);
  commit_steps(1, 10s);
  commit_steps(5, 1s);
  EXPECT_EQ(step_timeout(), 200s);
}

TEST_F(JobOfOneRank, AStepThatHasStalledOnceHasTheFullTimeoutAndNoOtherStepHas) {
  commit_steps(5);
  restart(3, true);
  commit_steps(1);
  EXPECT_EQ(step_timeout(), 60s);
  commit_steps(1);
  EXPECT_EQ(step_timeout(), std::nullopt);
  commit_steps(1);
  EXPECT_EQ(step_timeout(), 60s);
}

TEST_F(JobOfOneRank, AStepThatHasFailedInAnotherWayKeepsTheShortTimeout) {
  commit_steps(5);
  restart(4);
  commit_steps(1);
  EXPECT_EQ(step_timeout(), 60s);
}

TEST_F(JobOfOneRank, OnlyAStepThatNoAttemptHasCommittedIsProgress) {
  EXPECT_EQ(restart(0), 1);
  commit_steps(5);
  EXPECT_EQ(restart(5), 0);
  EXPECT_EQ(restart(2), 1);
  commit_steps(3);
  EXPECT_EQ(restart(5), 2);
  commit_steps(1);
  EXPECT_EQ(restart(6), 0);
}

TEST_F(JobOfOneRank, ADonorThatWasPassedOverDoesNotReplaceANewerCopy) {
  const auto peer = std::make_shared<Process>(getppid());
  peer->circle = ranks[0]->circle;
  jobs->join(peer, {});
  const auto offer = [&](const Process& donor, int steps) {
    now += step::HandOver::kTimeToGive;
    return jobs->offer(donor, {journal::Offer::Stage::at_rest, journal::kFirstReach + steps}, now);
  };
  const auto deposit = [&](const Process& donor, int steps) {
    journal::Deposit request{"1", std::to_string(steps), journal::kFirstReach + steps};
    jobs->deposit(donor, request, os::create_shared_memory("copy", 1));
  };
  ASSERT_EQ(offer(*ranks[0], 5), journal::Offer::Answer::give);
  ASSERT_EQ(offer(*peer, 6), journal::Offer::Answer::give);
  deposit(*peer, 6);
  deposit(*ranks[0], 5);
  EXPECT_EQ(vault.take_copies().at(0).path, "6");
}

TEST_F(JobOfOneRank, ARestoredCopyIsDroppedOnRequestButNotOnceAHandOverHasBegun) {
  for (const bool has_begun : {false, true}) {
    vault.deposit(ranks[0]->circle, "1", "path", os::create_shared_memory("copy", 1));
    if (has_begun) {
      jobs->begin_hand_over(ranks, false, now);
    }
    journal::Deposit request{"1"};
    jobs->deposit(*ranks[0], request, {});
    EXPECT_EQ(vault.has_copy(), has_begun);
  }
}

}  // namespace
}  // namespace instep::supervisor
