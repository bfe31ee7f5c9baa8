// When lost steps are too many.

#include "instep/step/skips.hpp"

#include <gtest/gtest.h>

#include <vector>

namespace instep::step {
namespace {

using Reaction = Skips::Reaction;

// Loses every step whose number, from 1, is a multiple of `period`.
std::vector<std::uint64_t> steps_that_warn(std::uint64_t period, std::uint64_t steps) {
  Skips skips(1);
  std::vector<std::uint64_t> warned;
  for (std::uint64_t lost = 1; lost * period <= steps; ++lost) {
    if (skips.add(lost * (period - 1)) != Reaction::go_on) {
      warned.push_back(lost * period);
    }
  }
  return warned;
}

TEST(Skips, OneMoreInARowThanAllowedEndsTheJob) {
  EXPECT_EQ(Skips(0).add(0), Reaction::give_up);
  Skips skips(2);
  EXPECT_EQ(skips.add(0), Reaction::go_on);
  EXPECT_EQ(skips.add(0), Reaction::go_on);
  EXPECT_EQ(skips.add(0), Reaction::give_up);
  EXPECT_EQ(skips.in_a_row(), 3);
}

TEST(Skips, ACommittedStepEndsTheRow) {
  Skips skips(2);
  for (const std::uint64_t committed : {5, 5, 6, 6}) {
    EXPECT_EQ(skips.add(committed), Reaction::go_on);
  }
}

TEST(Skips, ExactlyOneInAHundredIsTolerated) { EXPECT_TRUE(steps_that_warn(100, 100'000).empty()); }

TEST(Skips, MoreWarnsAtTheEleventhAndThenOnceInAWindow) {
  EXPECT_EQ(steps_that_warn(99, 1500), std::vector<std::uint64_t>{1089});
  EXPECT_EQ(steps_that_warn(10, 2500), (std::vector<std::uint64_t>{110, 1110, 2110}));
}

}  // namespace
}  // namespace instep::step
