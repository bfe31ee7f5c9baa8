// What the ledger keeps does not grow with the job.

#include <gtest/gtest.h>

#include "judge/scenario.hpp"

namespace instep::judge {
namespace {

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
