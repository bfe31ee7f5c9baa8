// Runs the commit protocol under seeded schedules. INSTEP_SCHEDULES sets how many.

#include <gtest/gtest.h>

#include <algorithm>
#include <numeric>
#include <random>

#include "instep/step/commit.hpp"
#include "step/schedules.hpp"

namespace instep::step {
namespace {

using journal::GroupId;
using Fault = Settled::Fault;

constexpr int kMaxRanks = 4;
constexpr int kSteps = 4;

struct PlannedCall {
  GroupId group;
  journal::Call call;
  journal::Origin origin;
  Rank sender = 0;  // of a message, whose receiver is `call.root`
  bool blocking;
};

// What all ranks mean to do in one step, and how each strays from it.
struct Script {
  std::vector<PlannedCall> calls;
  std::vector<int> fails_at;   // before this call, or never
  std::vector<int> leaves_at;  // votes early
};

class Simulation {
 public:
  Simulation(std::uint64_t seed, std::byte* memory)
      : random_(seed), size_(1 + pick(kMaxRanks)), board_(memory, size_) {
    groups_[0].resize(size_);
    std::iota(groups_[0].begin(), groups_[0].end(), 0);
    std::ranges::copy_if(groups_[0], std::back_inserter(groups_[1]), [&](Rank) { return pick(3) != 0; });
    for (Rank rank = 0; rank < size_; ++rank) {
      const auto members_of = [this, rank](GroupId id) {
        const std::vector<Rank>& members = members_in(id);
        return std::ranges::count(members, rank) != 0 ? members : std::vector<Rank>{};
      };
      ranks_.push_back({.commit = Commit(board_, rank, members_of)});
    }
    std::ranges::generate(scripts_, [&] { return script(); });
  }

  void run() {
    // Some schedules starve a rank for long, and in some a rank dies.
    const Rank slow = pick(size_ + 1);
    const int death_at = pick(4) == 0 ? pick(100) : -1;
    for (int idle = 0, moves = 0; idle < 400 * size_ && !finished(); ++moves) {
      const Rank rank = pick(size_);
      ranks_[rank].dead |= moves == death_at;
      const bool moved = (rank != slow || pick(10) == 0) && move(rank);
      idle = moved ? 0 : idle + 1;
    }
    check(std::ranges::any_of(ranks_, &RankState::dead));
  }

 private:
  enum class Phase : std::uint8_t { between, running, at_gate, sealed, finishing };
  using Made = std::tuple<int, Channel, std::size_t>;  // a step, and a call's place in its channel

  struct RankState {
    Commit commit;
    Phase phase = Phase::between;
    int step = -1;
    int next_call = 0;
    bool dead = false;
    bool waits = false;
    Channel gate;
    std::map<Channel, std::size_t> counts;
    std::vector<Made> open;
    std::vector<std::optional<Fault>> outcomes;  // none for a committed step
  };

  int pick(int count) { return static_cast<int>(random_() % count); }
  const std::vector<Rank>& members_in(GroupId id) { return groups_.at(static_cast<int>(id) - 1); }
  bool finished() {
    return std::ranges::all_of(ranks_, [](const RankState& rank) { return rank.outcomes.size() == kSteps; });
  }

  Script script() {
    Script made;
    for (int count = pick(6); count > 0; --count) {
      const int kind = pick(5);
      PlannedCall planned{GroupId{kind == 0 ? 2U : 1U},
                          {.op = journal::Op::all_reduce, .count = random_() % 9},
                          kind == 1 ? journal::Origin::ddp_buckets : journal::Origin::user,
                          0,
                          pick(2) == 0};
      if (kind == 2 && size_ > 1) {
        planned.sender = pick(size_);
        planned.call = {.op = journal::Op::send, .root = (planned.sender + 1 + pick(size_ - 1)) % size_};
      }
      made.calls.push_back(planned);
    }
    for (Rank rank = 0; rank < size_; ++rank) {
      const int calls = static_cast<int>(made.calls.size());
      made.fails_at.push_back(pick(5) == 0 ? pick(calls + 1) : -1);
      made.leaves_at.push_back(pick(8) == 0 ? pick(calls + 1) : calls);
    }
    return made;
  }

  std::vector<Rank> parties_of(const Channel& channel) {
    return channel.kind == Channel::Kind::message ? std::vector{channel.sender, channel.receiver}
                                                  : members_in(channel.group);
  }

  void make(Rank rank, const Channel& channel, bool drained) {
    RankState& state = ranks_[rank];
    state.open.emplace_back(state.step, channel, state.counts[channel]++);
    ++made_[state.open.back()];
    drained_in_[state.step] |= drained;
  }

  bool calls_have_finished(RankState& state) {
    std::erase_if(state.open, [&](const Made& call) {
      return made_[call] == parties_of(std::get<Channel>(call)).size();
    });
    return state.open.empty();
  }

  void fail(RankState& state, bool own_fault) {
    state.commit.fail(own_fault);
    state.phase = Phase::sealed;
  }

  // Returns whether the rank could do anything.
  bool move(Rank rank) {
    RankState& state = ranks_[rank];
    if (state.dead || state.outcomes.size() == kSteps) {
      return false;
    }
    switch (state.phase) {
      case Phase::between:
        state.commit.begin();
        ++state.step;
        state.next_call = 0;
        state.waits = false;
        state.counts.clear();
        state.phase = Phase::running;
        return true;
      case Phase::running:
        return (!state.waits || calls_have_finished(state)) && run_on(rank, state);
      case Phase::at_gate:
        return pass_gate(rank, state);
      case Phase::sealed:
        return follow_advice(rank, state);
      case Phase::finishing:
        state.phase = calls_have_finished(state) ? Phase::between : Phase::finishing;
        return state.phase == Phase::between;
    }
    return false;
  }

  bool run_on(Rank rank, RankState& state) {
    const Script& script = scripts_.at(state.step);
    if (state.next_call == script.fails_at[rank]) {
      fail(state, true);
      return true;
    }
    if (state.next_call == script.leaves_at[rank]) {
      if (!calls_have_finished(state)) {
        return false;
      }
      state.commit.vote(1, 0, true);
      state.phase = Phase::sealed;
      return true;
    }
    const PlannedCall& planned = script.calls[state.next_call++];
    const std::vector<Rank>& members = members_in(planned.group);
    const auto place = static_cast<Rank>(std::ranges::find(members, rank) - members.begin());
    journal::Record record{.origin = planned.origin, .group = planned.group, .call = planned.call};
    if (planned.call.point_to_point() && rank == planned.call.root) {
      record.call = {.op = journal::Op::recv, .root = planned.sender};
    } else if (place == std::ssize(members) || (planned.call.point_to_point() && rank != planned.sender)) {
      return true;
    }
    const Notice notice = notice_of(record, members, place, true);
    state.waits = planned.blocking;
    if (!state.commit.announce(notice, "shape")) {
      fail(state, false);
    } else if (notice.channel.kind == Channel::Kind::gated) {
      state.gate = notice.channel;
      state.phase = Phase::at_gate;
    } else {
      make(rank, notice.channel, false);
    }
    return true;
  }

  bool pass_gate(Rank rank, RankState& state) {
    const Commit::Gate gate = state.commit.gate(state.gate);
    if (gate == Commit::Gate::open) {
      make(rank, state.gate, false);
      state.phase = Phase::running;
    } else if (gate == Commit::Gate::shut) {
      fail(state, false);
    }
    return gate != Commit::Gate::wait;
  }

  bool follow_advice(Rank rank, RankState& state) {
    const Advice advice = state.commit.advise();
    if (const auto* drain = std::get_if<Drain>(&advice)) {
      EXPECT_NE(drain->channel.kind, Channel::Kind::gated);
      make(rank, drain->channel, true);
    } else if (const auto* settled = std::get_if<Settled>(&advice)) {
      state.outcomes.emplace_back(settled->fault);
      state.phase = Phase::finishing;
    } else if (std::holds_alternative<Committed>(advice)) {
      state.outcomes.emplace_back();
      state.phase = Phase::between;
    } else if (std::holds_alternative<Lost>(advice)) {
      fail(state, false);
    } else {
      EXPECT_TRUE(std::holds_alternative<Wait>(advice));
      return false;
    }
    return true;
  }

  void check(bool has_death) {
    ASSERT_TRUE(has_death || finished()) << "the ranks wait for each other";
    for (int step = 0; step < kSteps; ++step) {
      int committed = 0;
      int lost = 0;
      int dropped = 0;
      for (Rank rank = 0; rank < size_; ++rank) {
        if (step < std::ssize(ranks_[rank].outcomes)) {
          const std::optional<Fault> fault = ranks_[rank].outcomes[step];
          const Script& script = scripts_.at(step);
          const bool drops = fault.value_or(Fault::none) != Fault::none;
          ++(fault ? lost : committed);
          dropped += drops ? 1 : 0;
          EXPECT_TRUE(!drops || script.fails_at[rank] >= 0 ||
                      script.leaves_at[rank] < std::ssize(script.calls));
          EXPECT_TRUE(fault || script.fails_at[rank] < 0 || script.fails_at[rank] > script.leaves_at[rank]);
        }
      }
      EXPECT_TRUE(committed == 0 || (lost == 0 && !drained_in_.at(step)));
      EXPECT_TRUE(has_death || lost == 0 || dropped > 0);
    }
    for (const auto& [call, count] : made_) {
      EXPECT_TRUE(has_death || count == parties_of(std::get<Channel>(call)).size());
    }
  }

  std::mt19937_64 random_;
  int size_;
  Board board_;
  std::array<std::vector<Rank>, 2> groups_;
  std::vector<RankState> ranks_;
  std::array<Script, kSteps> scripts_;
  std::map<Made, std::size_t> made_;  // by how many ranks
  std::array<bool, kSteps> drained_in_{};
};

TEST(CommitSimulation, RanksAgreeOnEveryStepAndLeaveNoCallOpen) {
  const std::uint64_t schedules = schedule_count();
  for (std::uint64_t seed = 0; seed < schedules && !HasFailure(); ++seed) {
    SCOPED_TRACE("seed " + std::to_string(seed));
    const os::Mapping memory(os::create_shared_memory("board", Board::bytes_for(kMaxRanks)));
    Simulation(seed, memory.data()).run();
  }
}

}  // namespace
}  // namespace instep::step
