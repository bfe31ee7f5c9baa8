// Runs whole jobs, with their faults, hand-overs and restarts, under seeded schedules. INSTEP_SCHEDULES sets
// how many. Commit, Shelf, plan_recovery, HandOver and plan_for make the decisions; their callers are models.

#include <gtest/gtest.h>

#include <deque>
#include <iostream>

#include "step/recovery_rank.hpp"
#include "step/schedules.hpp"

namespace instep::step::recovery {
namespace {

struct Tally {
  std::uint64_t kills = 0;
  std::uint64_t killed_donors = 0;
  std::uint64_t restarts = 0;
  std::uint64_t records_from_votes = 0;
};

// It serves all schedules, since making it would take most of their time.
class Memory {
 public:
  Board fresh_board(int size) {
    std::memset(board_.data(), 0, Board::bytes_for(0));
    const Board board(board_.data(), size);
    for (Rank rank = 0; rank < size; ++rank) {
      board.page(rank, 0).begin(0);
      board.page(rank, 1).begin(0);
    }
    return board;
  }

  std::span<Shelf> fresh_shelves() {
    for (Shelf& shelf : shelves_) {
      shelf.put(0, UINT64_MAX, false, {});
      shelf.put(1, UINT64_MAX, false, {});
      shelf.put(0, UINT64_MAX, true, {});
    }
    return shelves_;
  }

 private:
  os::Mapping board_{os::create_shared_memory("board", Board::bytes_for(kMaxRanks))};
  std::array<Shelf, kMaxRanks> shelves_;
};

// The supervisor, the scheduler and the faults.
class SimulatedAttempt {
 public:
  SimulatedAttempt(Run& run, Memory& memory, Tally& tally, int faults)
      : run_(run),
        tally_(tally),
        world_{run, memory.fresh_board(run.size), memory.fresh_shelves()},
        faults_left_(faults),
        fault_at_(run.pick(40 * run.size)),
        hunts_donor_(faults > 0 && run.pick(3) == 0),
        slow_(run.pick(2 * run.size + 2)) {
    for (Rank rank = 0; rank < run.size; ++rank) {
      ranks_.emplace_back(world_, rank);
    }
  }

  // Returns whether the job has finished.
  bool play() {
    const os::Time give_up_at = run_.now + 2h;
    for (int moves = 0; !over_ && !std::ranges::all_of(ranks_, &SimulatedRank::finished); ++moves) {
      bring_faults(moves);
      if (!move_any()) {
        pass_time();
      }
      if (run_.now > give_up_at) {
        ADD_FAILURE() << "the attempt does not end";
        return true;
      }
    }
    run_.sealed = world_.hand_over.sealed();
    check_no_step_is_lost();
    return !over_;
  }

 private:
  void bring_faults(int moves) {
    if (faults_left_ > 0 && moves >= fault_at_) {
      --faults_left_;
      fault_at_ = moves + run_.pick(8 * run_.size);
      strike(ranks_[run_.pick(run_.size)]);
    }
    const auto donor = hunts_donor_ ? std::ranges::find_if(ranks_, &SimulatedRank::gives) : ranks_.end();
    if (donor != ranks_.end() && !donor->dead && run_.pick(run_.size + 1) == 0) {
      hunts_donor_ = false;
      if (run_.pick(3) != 0) {
        kill(*donor);
      } else {
        donor->donor_sleeps_until = run_.now + HandOver::kTimeToGive * run_.pick(3) + 1min * run_.pick(2);
        ++faults_;
      }
    }
  }

  void strike(SimulatedRank& rank) {
    ++faults_;
    switch (run_.pick(8)) {
      case 0:
      case 1:
        return rank.raise();
      case 2:
        rank.stopped = true;
        return;
      case 3:
        rank.main_sleeps_until = run_.pick(2) == 0 ? os::kNever : run_.now + 1s * run_.pick(30);
        return;
      default:
        --faults_;
        return kill(rank);
    }
  }

  void kill(SimulatedRank& rank) {
    if (!rank.dead && !rank.finished()) {
      ++faults_;
      ++tally_.kills;
      tally_.killed_donors += rank.gives() ? 1 : 0;
      rank.dead = true;
    }
  }

  // One thread, which may be the supervisor's, is starved for long.
  bool move_any() {
    const int threads = 2 * run_.size + 1;
    const int first = run_.pick(threads);
    const bool starves = run_.pick(16) != 0;
    for (int offset = 0; offset < threads; ++offset) {
      const int thread = (first + offset) % threads;
      if ((thread != slow_ || !starves) && move(thread)) {
        return true;
      }
    }
    return slow_ < threads && move(slow_);
  }

  bool move(int thread) {
    if (thread == 2 * run_.size) {
      return supervise();
    }
    return thread % 2 == 0 ? ranks_[thread / 2].move_main() : ranks_[thread / 2].move_donor();
  }

  // It ends the attempt at the first moment that it may.
  bool supervise() {
    for (Rank rank = 0; rank < run_.size; ++rank) {
      SimulatedRank& state = ranks_[rank];
      if (!world_.broken && (state.dead || state.raised)) {
        convict();
        return true;
      }
      if (state.dead && world_.hand_over.has(rank)) {
        world_.hand_over.remove(rank);
        return true;
      }
      if (state.stopped && world_.hand_over.has(rank) && world_.hand_over.busy(run_.now)) {
        state.stopped = false;
        return true;
      }
    }
    over_ = world_.broken && !world_.hand_over.busy(run_.now);
    return over_;
  }

  void convict() {
    EXPECT_GT(faults_, 0) << "an undisturbed attempt fails";
    world_.hand_over.begin(run_.now);
    world_.broken = true;
    idle_for_ = {};
  }

  // Only while no thread can move, so a timeout expires only for one that is blocked.
  void pass_time() {
    const os::Duration span = !world_.broken ? 20s : (idle_for_ < 1min ? 1s : 1min);
    run_.now += span;
    idle_for_ += span;
    if (!world_.broken && idle_for_ >= 1min) {
      convict();
    }
  }

  void check_no_step_is_lost() {
    const std::uint64_t kept = run_.copy ? run_.copy->step_count : 0;
    const std::uint64_t restored = world_.copy ? world_.copy->step_count : 0;
    const bool has_survivor = std::ranges::any_of(ranks_, &SimulatedRank::could_give);
    for (const SimulatedRank& rank : ranks_) {
      // Once another rank can give, one that is slow to speak is waited for only briefly.
      const bool too_slow = rank.main_sleeps_until != os::Time{} && rank.main_sleeps_until != os::kNever &&
                            world_.willing > (rank.has_offered() ? 1 : 0);
      const bool hangs = rank.donor_sleeps_until != os::Time{};
      if (rank.could_give() && !too_slow && !hangs) {
        EXPECT_GE(kept, rank.step_count()) << "a survivor's steps are lost";
      }
      if (faults_ == 1 && run_.size > 1) {
        EXPECT_TRUE(has_survivor);
        EXPECT_GE(kept, rank.step_count()) << "one fault has lost a step";
      }
      tally_.records_from_votes += rank.records_from_votes;
    }
    EXPECT_TRUE(kept >= restored || run_.drops_copy) << "a copy has given way to an older one";
    EXPECT_EQ(journal::kFirstReach + kept, run_.sealed) << "the copy is not the one that was sealed";
  }

  Run& run_;
  Tally& tally_;
  World world_;
  std::deque<SimulatedRank> ranks_;
  int faults_left_;
  int faults_ = 0;
  int fault_at_;
  bool hunts_donor_;
  int slow_;
  os::Duration idle_for_{};
  bool over_ = false;
};

void run_job(std::uint64_t seed, Memory& memory, Tally& tally) {
  const std::uint64_t bits = journal::digest(seed, 0);
  Run run{.random = std::minstd_rand(bits % std::minstd_rand::modulus)};
  run.size = 1 + run.pick(kMaxRanks);
  std::ranges::generate(run.batches, [&] { return 3 + run.pick(4); });
  run.points_without_step = journal::digest(bits, 1) & journal::digest(bits, 2);
  run.drops_copy = run.pick(3) == 0;
  for (int disturbed = 1 + run.pick(3); !testing::Test::HasFailure(); --disturbed) {
    if (SimulatedAttempt(run, memory, tally, disturbed > 0 ? 1 + run.pick(3) : 0).play()) {
      return;
    }
    ++tally.restarts;
  }
}

TEST(RecoverySimulation, RanksAgreeAndNoStepIsLostThatASurvivorHas) {
  Memory memory;
  Tally tally;
  const std::uint64_t schedules = schedule_count();
  for (std::uint64_t seed = 0; seed < schedules; ++seed) {
    SCOPED_TRACE("seed " + std::to_string(seed));
    run_job(seed, memory, tally);
    ASSERT_FALSE(HasFailure());
  }
  std::cout << schedules << " jobs had " << tally.restarts << " restarts and " << tally.kills << " kills, "
            << tally.killed_donors << " of them of a donor at work; " << tally.records_from_votes
            << " records were from a vote\n";
  // Or the schedules have drifted away from the hard cases.
  EXPECT_GE(tally.killed_donors, schedules / 50);
  EXPECT_GE(tally.records_from_votes, schedules / 50);
}

}  // namespace
}  // namespace instep::step::recovery
