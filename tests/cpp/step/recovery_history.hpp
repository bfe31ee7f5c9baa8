// All that has happened in a simulated job, which no rank knows, and what must hold for it.
#pragma once

#include <gtest/gtest.h>

#include <array>
#include <vector>

#include "instep/step/board.hpp"
#include "instep/step/shelf.hpp"

namespace instep::step::recovery {

inline constexpr int kMaxRanks = 4;

// Every try at a step has its own, so it stands for the parameters after that step. 0 is before the first.
using StepId = std::size_t;

// What a rank writes on its shelf.
struct Own {
  Rank rank = 0;
  Point point = 0;  // where it would go on
  StepId after = 0;
  int taken = 0;  // batches
};

struct Copy {
  Point point = 0;
  std::uint64_t step_count = 0;
  StepId parameters = 0;
  std::array<Own, kMaxRanks> ranks{};
};

class History {
 public:
  StepId add_step(StepId parameters) {
    steps_.push_back({.parent = parameters, .count = steps_[parameters].count + 1});
    return steps_.size() - 1;
  }

  // `taken` counts the batch in hand, unless that is a filler.
  void enter(StepId id, const Own& own, int taken) {
    EXPECT_EQ(own.after, steps_[id].parent) << "ranks begin a step with different parameters";
    expect_no_batch_missed(own);
    steps_[id].taken.at(own.rank) = taken;
  }

  void learn(StepId id, Decision decision) {
    const Decision known = std::exchange(steps_[id].decision, decision);
    EXPECT_TRUE(known == Decision::none || known == decision) << "ranks disagree on a step";
  }

  void skip(Rank rank, int batch) { skipped_.at(rank) |= 1U << static_cast<unsigned>(batch); }

  void check_restored(const Copy& copy, Rank rank) const {
    const Step& step = steps_[copy.parameters];
    EXPECT_EQ(step.decision, Decision::committed);
    EXPECT_EQ(step.count, copy.step_count);
    const Own& own = copy.ranks.at(rank);
    EXPECT_EQ(own.rank, rank);
    EXPECT_EQ(own.point, copy.point) << "a rank's record is of another resume point";
    EXPECT_EQ(own.after, copy.parameters) << "a rank's record is of another step";
    expect_no_batch_missed(own);
  }

  // Each batch up to the rank's place is in its parameters once, or was skipped.
  void expect_no_batch_missed(const Own& own) const {
    const int trained = steps_[own.after].taken.at(own.rank);
    EXPECT_GE(own.taken, trained) << "a batch would be committed twice";
    for (int batch = trained; batch < own.taken; ++batch) {
      EXPECT_NE(skipped_.at(own.rank) & 1U << static_cast<unsigned>(batch), 0U) << "a batch is left out";
    }
  }

 private:
  struct Step {
    StepId parent = 0;
    std::uint64_t count = 0;
    Decision decision = Decision::none;
    std::array<int, kMaxRanks> taken{};
  };

  std::vector<Step> steps_{1};
  std::array<unsigned, kMaxRanks> skipped_{};
};

}  // namespace instep::step::recovery
