#include "instep/judge/pace.hpp"

#include <gtest/gtest.h>

#include <random>

namespace instep::judge {
namespace {

// One rank's part in one step, in seconds.
struct Cost {
  double computing = 0;
  double loading = 0;
  double queued = 0;
};
using Costs = std::function<Cost(Rank, int step)>;

Duration in_ticks(double seconds) {
  return std::chrono::duration_cast<Duration>(std::chrono::duration<double>(seconds));
}

// Ranks that meet after every step, for five minutes. Each host's laps come by themselves.
std::vector<Verdict> warnings_of(int size, int hosts, const Costs& cost_of) {
  Pace pace;
  std::vector<Verdict> warnings;
  int step = 0;
  for (int number = 0; number < 60; ++number) {
    std::vector<Lap> laps(size);
    for (; laps[0].length < least_lap({}) || laps[0].steps < kLeastStepsInLap; ++step) {
      std::vector<Cost> costs;
      double longest = 0;
      for (Rank rank = 0; rank < size; ++rank) {
        const Cost& cost = costs.emplace_back(cost_of(rank, step));
        longest = std::max(longest, cost.computing + cost.loading + cost.queued);
      }
      for (Rank rank = 0; rank < size; ++rank) {
        const Cost& cost = costs[rank];
        Lap& lap = laps[rank];
        lap = {rank,
               lap.steps + 1,
               lap.length + in_ticks(longest),
               lap.peers + in_ticks(longest - cost.computing - cost.loading - cost.queued),
               lap.data + in_ticks(cost.loading),
               lap.queued + in_ticks(cost.queued),
               {"train.py", 20},
               {"data.py", 7}};
      }
    }
    for (std::ptrdiff_t host = 0; host < hosts; ++host) {
      if (auto warning = pace.add(std::span(laps).subspan(host * size / hosts, size / hosts), size)) {
        warnings.push_back(*warning);
      }
    }
  }
  return warnings;
}

class PaceOfRandomJob : public testing::TestWithParam<int> {
 protected:
  double between(double least, double most) { return std::uniform_real_distribution(least, most)(random); }
  int up_to(int most) { return std::uniform_int_distribution(0, most)(random); }
  Cost usual_cost() { return {step_time * between(0.7, 1.3), step_time * between(0, 0.2)}; }

  std::mt19937_64 random{static_cast<std::uint64_t>(GetParam())};
  int hosts = 1 + up_to(2);
  int size = hosts * (2 + up_to(3));
  double step_time = between(0.1, 1.5);
  Rank odd = up_to(size - 1);
};

TEST_P(PaceOfRandomJob, SlowRankIsNamedOnceWithItsCauseAndLine) {
  const bool by_data = up_to(1) == 1;
  const double extra = step_time * between(1, 5);
  const auto warnings = warnings_of(size, hosts, [&](Rank rank, int) {
    Cost cost = usual_cost();
    (by_data ? cost.loading : cost.computing) += rank == odd ? extra : 0;
    return cost;
  });
  ASSERT_EQ(warnings.size(), 1);
  EXPECT_EQ(warnings[0].culprits, std::vector{odd});
  EXPECT_TRUE(warnings[0].summary.ends_with(by_data ? "its data" : "its compute")) << warnings[0].summary;
  EXPECT_EQ(warnings[0].ranks.at(0).line, by_data ? 7 : 20);
}

TEST_P(PaceOfRandomJob, NoiseGetsNoWarning) {
  EXPECT_TRUE(warnings_of(size, hosts, [&](Rank, int) { return usual_cost(); }).empty());
}

TEST_P(PaceOfRandomJob, RankThatNowAndThenValidatesAloneGetsNoWarning) {
  const int every = static_cast<int>(between(15, 60) / step_time);
  const auto cost_of = [&](Rank rank, int step) {
    return rank == odd && step % every == 0 ? Cost{between(1, 200)} : usual_cost();
  };
  EXPECT_TRUE(warnings_of(size, hosts, cost_of).empty());
}

TEST_P(PaceOfRandomJob, RankThatLacksACoreGetsNoWarning) {
  const auto cost_of = [&](Rank rank, int) {
    Cost cost = usual_cost();
    cost.queued = rank == odd ? 2 * cost.computing : 0;
    return cost;
  };
  EXPECT_TRUE(warnings_of(size, hosts, cost_of).empty());
}

TEST_P(PaceOfRandomJob, SlownessThatMovesFromRankToRankGetsNoWarning) {
  const int turn = 1 + static_cast<int>(3 / step_time);
  const auto cost_of = [&](Rank rank, int step) {
    return rank == step / turn % size ? Cost{3 * step_time} : usual_cost();
  };
  EXPECT_TRUE(warnings_of(size, hosts, cost_of).empty());
}

INSTANTIATE_TEST_SUITE_P(Seeds, PaceOfRandomJob, testing::Range(0, 25));

TEST(Pace, SlowHostIsNamedWithItsFigures) {
  const auto warnings = warnings_of(4, 2, [](Rank rank, int) { return Cost{0.09, rank < 2 ? 0.01 : 0.16}; });
  ASSERT_EQ(warnings.size(), 1);
  EXPECT_EQ(warnings[0].summary,
            "warning: ranks 2 and 3 are steadily slower than the rest, because of their data");
  EXPECT_EQ(warnings[0].hint,
            "Rank 2 waits 160 ms a step for data, the others 10 ms.\n"
            "They have spent 60% of the last 30 s waiting. `instep top` shows every rank.");
}

TEST(Pace, DifferenceOfUnderTwoMillisecondsGetsNoWarning) {
  EXPECT_TRUE(warnings_of(2, 1, [](Rank rank, int) { return Cost{rank == 0 ? 0.002 : 0.0005}; }).empty());
}

TEST(Pace, RankThatStepsAtAnotherRateHasAnotherRole) {
  using std::chrono::seconds;
  std::vector ranks{std::deque<Lap>(kSteadyLaps, {0, 10, seconds(5)}),
                    std::deque<Lap>(kSteadyLaps, {1, 10, seconds(5), seconds(4)})};
  EXPECT_TRUE(find_slow_ranks(ranks));
  ranks[0].assign(kSteadyLaps, {0, 100, seconds(5)});
  EXPECT_FALSE(find_slow_ranks(ranks));
}

TEST(Pace, LapsThatCannotBeTrueAreHarmless) {
  Pace pace;
  const std::vector<Lap> laps{{.rank = -1}, {.rank = 0}, {.rank = 1, .steps = 3}, {.rank = 2}};
  for (int round = 0; round < 2 * kSteadyLaps; ++round) {
    EXPECT_FALSE(pace.add(laps, 2));
  }
}

}  // namespace
}  // namespace instep::judge
