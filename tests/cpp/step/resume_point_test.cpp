// What the ranks do next, between two steps.

#include "instep/step/resume_point.hpp"

#include <gtest/gtest.h>

namespace instep::step {
namespace {

using Kind = Plan::Kind;

Plan plan_of(const std::vector<Standing>& ranks) { return plan_for(ranks); }

TEST(ResumePoint, RanksThatAllHaveDataGoOnHoweverMuchEachHas) {
  EXPECT_EQ(plan_of({{.batches = 1}, {.batches = 3}}).kind, Kind::even);
}

TEST(ResumePoint, TheLoopEndsWhenAllHaveRunOut) {
  EXPECT_EQ(plan_of({{.has_filler = true}, {}}).kind, Kind::ran_out);
}

TEST(ResumePoint, AFillerIsAsLongAsTheLongestRealSequence) {
  const Plan plan = plan_of({{.has_filler = true}, {.batches = 3}, {.batches = 2}});
  EXPECT_EQ(plan.kind, Kind::uneven);
  EXPECT_EQ(plan.real, (std::vector<journal::Rank>{1, 2}));
  EXPECT_EQ(plan.filler_length, 3);
  EXPECT_FALSE(plan.needs_loan);
}

TEST(ResumePoint, ARankWithNeitherBatchNorFillerNeedsALoan) {
  EXPECT_TRUE(plan_of({{}, {.batches = 1}, {.has_filler = true}}).needs_loan);
}

TEST(ResumePoint, OneRankStopsAllEvenIfItHasRunOut) {
  EXPECT_EQ(plan_of({{.batches = 1}, {.stops = true}}).kind, Kind::stop);
}

TEST(ResumePoint, OneRankPausesAllUnlessTheyAreAboutToEnd) {
  EXPECT_EQ(plan_of({{.batches = 1}, {.pauses = true}}).kind, Kind::paused);
  EXPECT_EQ(plan_of({{}, {.pauses = true}}).kind, Kind::ran_out);
  EXPECT_EQ(plan_of({{.batches = 1, .stops = true}, {.batches = 1, .pauses = true}}).kind, Kind::stop);
}

TEST(ResumePoint, AStopDoesNotHideThatTheRanksHaveDiverged) {
  EXPECT_EQ(plan_of({{.history = 1, .stops = true}, {.history = 1}, {.history = 2}}).kind, Kind::diverged);
}

}  // namespace
}  // namespace instep::step
