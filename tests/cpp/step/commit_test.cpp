// Single schedules of the commit protocol, for what the simulation's well-matched programs do not reach.

#include "instep/step/commit.hpp"

#include <gtest/gtest.h>

namespace instep::step {
namespace {

using Fault = Settled::Fault;

class ThreeRanks : public testing::Test {
 protected:
  ThreeRanks() {
    for (const Rank rank : members_) {
      ranks.emplace_back(Board(memory_.data(), kSize), rank, [this](journal::GroupId) { return members_; });
      ranks.back().begin();
    }
  }

  bool all_reduce(Rank rank, std::uint64_t count = 4) {
    const journal::Record record{.group = journal::GroupId{1},
                                 .call = {.op = journal::Op::all_reduce, .count = count}};
    return ranks[rank].announce(notice_of(record, members_, rank, true), std::to_string(rank));
  }

  template <typename Expected>
  bool is_told(Rank rank) {
    return std::holds_alternative<Expected>(ranks[rank].advise());
  }

  Fault fault_of(Rank rank) { return std::get<Settled>(ranks[rank].advise()).fault; }

  std::vector<Commit> ranks;

 private:
  static constexpr int kSize = 3;
  std::vector<Rank> members_{0, 1, 2};
  os::Mapping memory_{os::create_shared_memory("board", Board::bytes_for(kSize))};
};

TEST_F(ThreeRanks, CallsThatDifferCommitNothing) {
  for (const Rank rank : {0, 1, 2}) {
    EXPECT_TRUE(all_reduce(rank, rank == 2 ? 5 : 4));
    ranks[rank].vote(1, 0, false);
  }
  EXPECT_TRUE(is_told<Mismatch>(0));
  EXPECT_EQ(ranks[0].decision(), Decision::none);
}

TEST_F(ThreeRanks, NoCallIsAnnouncedOnceTheStepIsLost) {
  ranks[1].fail(true);
  EXPECT_FALSE(all_reduce(0));
}

TEST_F(ThreeRanks, ACallIsDrainedOnlyOnceEveryPartyHasAnnouncedItOrSealed) {
  EXPECT_TRUE(all_reduce(0));
  ranks[1].fail(true);
  EXPECT_TRUE(is_told<Wait>(1));
  ranks[2].fail(false);
  EXPECT_EQ(std::get<Drain>(ranks[1].advise()).descriptions, (std::vector<std::string_view>{"0", "", ""}));
}

TEST_F(ThreeRanks, ARankThatMayHaveFailedOnDrainedDataKeepsItsBatch) {
  EXPECT_TRUE(all_reduce(0));
  for (const Rank rank : {1, 2, 0}) {
    ranks[rank].fail(true);
  }
  for (const Rank rank : {1, 2}) {
    EXPECT_TRUE(is_told<Drain>(rank));
    EXPECT_EQ(fault_of(rank), Fault::failed);
  }
  EXPECT_EQ(fault_of(0), Fault::none);
}

}  // namespace
}  // namespace instep::step
