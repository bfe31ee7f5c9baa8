#include "instep/judge/lookout.hpp"

#include <gtest/gtest.h>

#include <limits>

namespace instep::judge {
namespace {

Sighting replica_seen(Rank rank, std::uint64_t occasion, journal::Mark bias) {
  return {.rank = rank, .occasion = occasion, .names = {"weight", "bias"}, .marks = {{3, 5}, bias}};
}

TEST(Lookout, WarnsOnceOfDriftAndNamesOnlyTheParameterThatDiffers) {
  Lookout lookout;
  EXPECT_TRUE(lookout.add(replica_seen(2, 1, {1, 1})).is_news);
  EXPECT_FALSE(lookout.add(replica_seen(1, 1, {1, 1})).is_news);
  const Verdict warning = lookout.add(replica_seen(0, 1, {1.01F, 1})).warning.value_or(Verdict{});
  EXPECT_EQ(warning.summary, "warning: the DDP replicas of ranks 0 and 2 have drifted apart");
  EXPECT_TRUE(warning.hint.starts_with("They differ in bias.\n"));
  EXPECT_FALSE(lookout.add(replica_seen(3, 1, {2, 2})).warning);
}

TEST(Lookout, RoundingOtherOccasionsAndNanOnAllRanksAreNoDrift) {
  constexpr float kNan = std::numeric_limits<float>::quiet_NaN();
  Lookout lookout;
  for (const Sighting& sighting :
       {replica_seen(0, 1, {1, 1}), replica_seen(1, 1, {1.000001F, 1}), replica_seen(1, 2, {7, 7}),
        replica_seen(0, 3, {kNan, kNan}), replica_seen(1, 3, {kNan, kNan})}) {
    EXPECT_FALSE(lookout.add(sighting).warning);
  }
  EXPECT_TRUE(lookout.add(replica_seen(2, 3, {1, 1})).warning);
}

TEST(Lookout, ParameterHasDriftedOnlyIfItDiffersAtEveryMoment) {
  Lookout lookout;
  const auto seen = [&](Rank rank, journal::Mark earlier, journal::Mark later) {
    return lookout.add({.rank = rank, .names = {"bias"}, .marks = {earlier, later}}).warning;
  };
  EXPECT_FALSE(seen(0, {1, 1}, {1, 1}));
  EXPECT_FALSE(seen(1, {2, 2}, {1, 1}));
  EXPECT_FALSE(seen(2, {1, 1}, {2, 2}));
  EXPECT_TRUE(seen(3, {2, 2}, {2, 2}));
}

TEST(Lookout, ForgetsOldOccasionsAndIgnoresASightingWithTooFewMarks) {
  Lookout lookout;
  for (std::uint64_t occasion = 0; occasion < 5000; ++occasion) {
    lookout.add(replica_seen(0, occasion, {1, 1}));
  }
  EXPECT_FALSE(lookout.add(replica_seen(1, 0, {2, 2})).warning);
  EXPECT_FALSE(lookout.add({.rank = 1, .occasion = 4999, .names = {"weight", "bias"}}).warning);
  EXPECT_TRUE(lookout.add(replica_seen(1, 4999, {2, 2})).warning);
}

}  // namespace
}  // namespace instep::judge
