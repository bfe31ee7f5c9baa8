#include "instep/step/hand_over.hpp"

#include <gtest/gtest.h>

namespace instep::step {
namespace {

using namespace std::chrono_literals;
using Answer = HandOver::Answer;
using Stage = journal::Offer::Stage;

// Three holders whose world has failed, and a copy of step 2.
class Donors : public testing::Test {
 protected:
  Donors() {
    for (const int holder : {0, 1, 2}) {
      hand_over.add(holder);
    }
    hand_over.begin(now);
  }

  Answer offer(int holder, int steps, Stage stage = Stage::interrupted) {
    return hand_over.offer(holder, {stage, journal::kFirstReach + steps}, now);
  }

  HandOver hand_over{journal::kFirstReach + 2};
  os::Time now{};
};

TEST_F(Donors, TheFurthestGivesOnceAllHaveSpokenAndNobodyIsStoppedBefore) {
  EXPECT_EQ(offer(0, 5), Answer::wait);
  EXPECT_EQ(offer(1, 6), Answer::wait);
  EXPECT_EQ(offer(2, 5), Answer::wait);
  EXPECT_EQ(offer(1, 6), Answer::give);
  EXPECT_TRUE(hand_over.busy(now));
  EXPECT_EQ(offer(1, 6, Stage::given), Answer::done);
  EXPECT_FALSE(hand_over.busy(now));
  EXPECT_EQ(offer(0, 5), Answer::done);
}

TEST_F(Donors, OneGivesAtATimeAndTheNextIsAskedIfItDiesOrFails) {
  EXPECT_EQ(offer(0, 5), Answer::wait);
  EXPECT_EQ(offer(1, 6), Answer::wait);
  EXPECT_EQ(offer(2, 6), Answer::give);
  EXPECT_EQ(offer(1, 6), Answer::wait);
  hand_over.remove(2);
  EXPECT_EQ(offer(0, 5), Answer::wait);
  EXPECT_EQ(offer(1, 6), Answer::give);
  EXPECT_EQ(offer(1, 6, Stage::unable), Answer::done);
  EXPECT_EQ(offer(0, 5), Answer::give);
}

TEST_F(Donors, ASilentHolderIsWaitedForBrieflyIfAnotherCanGive) {
  now += HandOver::kPatience - 1ms;
  EXPECT_EQ(offer(0, 5), Answer::wait);
  now += 1ms;
  EXPECT_EQ(offer(0, 5), Answer::give);
}

TEST_F(Donors, TheLastPossibleDonorIsWaitedForLonger) {
  hand_over.remove(0);
  EXPECT_EQ(offer(1, 5, Stage::unable), Answer::done);
  EXPECT_TRUE(hand_over.busy(now + HandOver::kLastPatience - 1ms));
  EXPECT_FALSE(hand_over.busy(now + HandOver::kLastPatience));
}

TEST_F(Donors, ASilentHolderIsWaitedForAgainIfTheDonorDiesButNotOnceThatHasGiven) {
  now += HandOver::kPatience;
  EXPECT_EQ(offer(0, 5), Answer::give);
  hand_over.remove(0);
  EXPECT_TRUE(hand_over.busy(now));
  EXPECT_EQ(offer(1, 5), Answer::give);
  EXPECT_EQ(offer(1, 5, Stage::given), Answer::done);
  EXPECT_FALSE(hand_over.busy(now));
}

TEST_F(Donors, WhatTheCopyHasIsNotGivenAgain) { EXPECT_EQ(offer(0, 2), Answer::done); }

TEST_F(Donors, OneThatHangsAsItGivesIsPassedOver) {
  hand_over.remove(2);
  EXPECT_EQ(offer(0, 5), Answer::wait);
  EXPECT_EQ(offer(1, 5), Answer::give);
  now += HandOver::kTimeToGive - 1ms;
  EXPECT_EQ(offer(0, 5), Answer::wait);
  now += 1ms;
  EXPECT_EQ(offer(0, 5), Answer::give);
  EXPECT_FALSE(hand_over.busy(now + HandOver::kTimeToGive));
}

TEST(HandOver, AHolderThatEndsWellGivesWithoutWaitingForThoseThatRunOn) {
  HandOver hand_over(journal::kFirstReach);
  hand_over.add(0);
  hand_over.add(1);
  EXPECT_FALSE(hand_over.busy({}));
  EXPECT_EQ(hand_over.offer(0, {Stage::at_rest, journal::kFirstReach + 1}, {}), Answer::give);
}

TEST(HandOver, WhatADroppedCopyHadIsGivenAgain) {
  HandOver hand_over(journal::kFirstReach + 2);
  hand_over.add(0);
  EXPECT_TRUE(hand_over.unseal());
  EXPECT_EQ(hand_over.offer(0, {Stage::interrupted, journal::kFirstReach + 2}, {}), Answer::give);
}

}  // namespace
}  // namespace instep::step
