// Single schedules across hosts, and the shelves that keep other hosts' records.

#include <gtest/gtest.h>

#include <algorithm>

#include "instep/step/commit.hpp"
#include "instep/step/far_shelves.hpp"
#include "step/mirrored_boards.hpp"

namespace instep::step {
namespace {

class TwoHosts : public testing::Test {
 protected:
  TwoHosts() {
    for (const Rank rank : members_) {
      ranks.emplace_back(
          boards.board_of(rank), rank, [this](journal::GroupId) { return members_; }, 1);
    }
  }

  void run_to_vote(Rank rank, Number step, std::uint64_t history = 0) {
    boards.begin(rank, step);
    ranks[rank].begin();
    const journal::Record record{.group = journal::GroupId{1}, .call = {.op = journal::Op::all_reduce}};
    EXPECT_TRUE(ranks[rank].announce(notice_of(record, members_, rank, true), "shape"));
    boards.tell(rank);
    ranks[rank].look_ahead(true, false, history);
    ranks[rank].vote(1, 0, false);
    boards.tell(rank);
  }

  MirroredBoards boards{2, 1};
  std::vector<Commit> ranks;

 private:
  std::vector<Rank> members_{0, 1};
};

TEST_F(TwoHosts, AStepThatGoesWellCostsEachRankOneMessage) {
  for (Number step = 1; step <= 5; ++step) {
    run_to_vote(0, step);
    run_to_vote(1, step);
    for (const Rank rank : {0, 1}) {
      EXPECT_TRUE(boards.deliver(1 - rank, rank));
      EXPECT_TRUE(std::holds_alternative<Committed>(ranks[rank].advise()));
      EXPECT_TRUE(ranks[rank].all_promise());
      boards.board_of(rank).take_stance(rank, {step, false});
      boards.tell(rank);
      boards.watch(rank);
      EXPECT_EQ(boards.messages_of(rank), step);
    }
  }
}

TEST_F(TwoHosts, ARankCannotTakeBackAVoteOnWhichAnotherHostMayHaveCommitted) {
  run_to_vote(0, 1);
  run_to_vote(1, 1);
  EXPECT_TRUE(boards.deliver(1, 0));
  EXPECT_TRUE(std::holds_alternative<Committed>(ranks[0].advise()));
  ranks[1].fail(true);
  EXPECT_EQ(ranks[1].decision(), Decision::none);
}

TEST_F(TwoHosts, RanksWhoseLastStepEndedDifferentlyCommitNothing) {
  run_to_vote(0, 1, 7);
  run_to_vote(1, 1, 8);
  EXPECT_TRUE(boards.deliver(1, 0));
  EXPECT_TRUE(std::get<Mismatch>(ranks[0].advise()).in_history);
}

TEST_F(TwoHosts, NewsThatIsCutShortIsRefused) {
  EXPECT_THROW(take_in(boards.board_of(0), 1, "short"), std::runtime_error);
}

using Parts = std::vector<std::string_view>;

TEST(FarShelves, OnlyThePartsThatChangedTravel) {
  const std::string large(10000, 'x');
  RecordPacker packer;
  FarShelves shelves(3);
  shelves.put(2, packer.pack(1, 0, true, Parts{"", "own", large, "random"}).bytes);
  const auto same = packer.pack(2, 1, false, Parts{"shared", "own again", large, "random"});
  EXPECT_TRUE(same.follows_commit && !same.changed);
  EXPECT_LT(same.bytes.size(), 100);
  shelves.put(2, same.bytes);
  shelves.put(2, packer.pack(2, 1, true, Parts{"", "own", large, "drawn"}).bytes);
  const auto changed = packer.pack(3, 2, false, Parts{"shared", "own", large, ""});
  EXPECT_TRUE(changed.follows_commit && changed.changed);
  shelves.put(2, changed.bytes);

  const std::vector<OwnRecord> records = FarShelves::read(shelves.descriptor(), 2);
  ASSERT_EQ(records.size(), 4);
  EXPECT_EQ(std::ranges::find(records, 3, &OwnRecord::point)->parts,
            (std::vector<std::string>{"shared", "own", large, ""}));
  EXPECT_TRUE(FarShelves::read(shelves.descriptor(), 1).empty());
}

// The far rank has committed a step that this host never heard decided, and has voted on the next.
TEST(FarShelves, AHostThatMissedADecisionStillHasRecordsForItsOwnLastStep) {
  RecordPacker packer;
  FarShelves shelves(2);
  Shelf own;
  for (Point point = 1; point <= 3; ++point) {
    for (const bool at_vote : {false, true}) {
      shelves.put(1, packer.pack(point, point - 1, at_vote, Parts{"far"}).bytes);
      if (point < 3) {
        own.put(point, point - 1, at_vote, Parts{"near"});
      }
    }
  }
  const std::vector ranks{Shelf::read(own.descriptor()), FarShelves::read(shelves.descriptor(), 1)};
  const std::optional<Recovery> recovery = plan_recovery(ranks, 1);
  EXPECT_EQ(recovery.value_or(Recovery{}).point, 2);
}

}  // namespace
}  // namespace instep::step
