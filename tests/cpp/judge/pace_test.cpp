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
  bool sends = false;
};
using Costs = std::function<Cost(Rank, int step)>;

Duration in_ticks(double seconds) {
  return std::chrono::duration_cast<Duration>(std::chrono::duration<double>(seconds));
}

// Ranks that meet after every step, for ten minutes. Each host's laps come by themselves.
std::vector<Verdict> warnings_of(int size, int hosts, const Costs& cost_of) {
  Pace pace;
  std::vector<Verdict> warnings;
  std::vector<Stopwatch> watches(size);
  const auto lap_is_over = [](const Stopwatch& watch) {
    return watch.lap().length >= least_lap({}) && watch.lap().steps >= kLeastStepsInLap;
  };
  std::vector<Duration> queued(size);
  double now = 0;
  for (int step = 0; now < 600; ++step) {
    std::vector<Cost> costs;
    double longest = 0;
    for (Rank rank = 0; rank < size; ++rank) {
      const Cost& cost = costs.emplace_back(cost_of(rank, step));
      longest = std::max(longest, cost.computing + cost.loading + cost.queued);
    }
    now += longest;
    for (Rank rank = 0; rank < size; ++rank) {
      const Cost& cost = costs[rank];
      watches[rank].add({.length = in_ticks(cost.loading), .data = in_ticks(cost.loading)});
      watches[rank].add({.steps = 1,
                         .length = in_ticks(longest - cost.loading),
                         .peers = in_ticks(longest - cost.computing - cost.loading - cost.queued),
                         .has_messages = cost.sends});
      queued[rank] += in_ticks(cost.queued);
    }
    if (!std::ranges::all_of(watches, lap_is_over)) {
      continue;
    }
    std::vector<Lap> laps;
    for (Rank rank = 0; rank < size; ++rank) {
      Lap& lap = laps.emplace_back(watches[rank].take_lap());
      lap.rank = rank;
      lap.queued = std::exchange(queued[rank], {});
      lap.computing = {"train.py", 20};
      lap.loading = {"data.py", 7};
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

TEST_P(PaceOfRandomJob, RankThatValidatesAloneAfterShortEpochsGetsNoWarning) {
  step_time = between(0.01, 0.2);
  const int epoch = 20 + up_to(30);
  const double validation = epoch * step_time * between(1, 10);
  const auto cost_of = [&](Rank rank, int step) {
    return rank == odd && step % epoch == 0 ? Cost{validation} : usual_cost();
  };
  EXPECT_TRUE(warnings_of(size, hosts, cost_of).empty());
}

TEST_P(PaceOfRandomJob, LoaderWhoseWorkersDeliverInBurstsIsNamed) {
  step_time = between(0.02, 0.1);
  const int workers = 2 + up_to(14);
  const auto warnings = warnings_of(size, hosts, [&](Rank rank, int step) {
    Cost cost = usual_cost();
    cost.loading += rank == odd && step % workers == 0 ? workers * step_time : 0;
    return cost;
  });
  ASSERT_EQ(warnings.size(), 1);
  EXPECT_EQ(warnings[0].culprits, std::vector{odd});
  EXPECT_TRUE(warnings[0].summary.ends_with("its data"));
}

TEST_P(PaceOfRandomJob, PipelineWithALargerStageGetsNoWarning) {
  const auto cost_of = [&](Rank rank, int) { return Cost{step_time * (rank == odd ? 3 : 1), 0, 0, true}; };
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
