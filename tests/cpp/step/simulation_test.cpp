// Runs the commit protocol under seeded schedules, on one host and on several. INSTEP_SCHEDULES sets how
// many.

#include <gtest/gtest.h>

#include <algorithm>
#include <numeric>
#include <random>
#include <set>

#include "instep/step/commit.hpp"
#include "step/mirrored_boards.hpp"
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
  std::vector<bool> objects;   // at the promised point before the step, and then retracts it
};

class Simulation {
 public:
  Simulation(std::uint64_t seed, int hosts, int ranks_per_host)
      : random_(seed), size_(hosts * ranks_per_host), boards_(size_, ranks_per_host) {
    groups_[0].resize(size_);
    std::iota(groups_[0].begin(), groups_[0].end(), 0);
    std::ranges::copy_if(groups_[0], std::back_inserter(groups_[1]), [&](Rank) { return pick(3) != 0; });
    for (Rank rank = 0; rank < size_; ++rank) {
      const auto members_of = [this, rank](GroupId id) {
        const std::vector<Rank>& members = members_in(id);
        return std::ranges::count(members, rank) != 0 ? members : std::vector<Rank>{};
      };
      ranks_.push_back(
          {.commit = Commit(boards_.board_of(rank), rank, members_of, boards_.ranks_per_host())});
    }
    std::ranges::generate(scripts_, [&] { return script(); });
  }

  void run() {
    // Some schedules starve a rank for long, and in some a rank or a host dies, or a host is cut off.
    const Rank slow = pick(size_ + 1);
    const Rank slow_sender = pick(size_ + 1);
    const int hosts = boards_.hosts();
    const int fault_at = pick(4) == 0 ? pick(100 * hosts * hosts) : -1;
    int moves = 0;
    for (int idle = 0; idle < 400 * size_ * hosts * hosts && !finished(); ++moves) {
      const Rank rank = pick(size_);
      if (moves == fault_at) {
        strike(rank);
      }
      const bool moved = hosts == 1 || pick(2) == 0 ? (rank != slow || pick(10) == 0) && move(rank)
                                                    : (rank != slow_sender || pick(10) == 0) && carry(rank);
      idle = moved ? 0 : idle + 1;
    }
    check(fault_at >= 0 && fault_at < moves);
  }

 private:
  enum class Phase : std::uint8_t { between, objecting, running, at_gate, sealed, finishing };
  using Made = std::tuple<int, Channel, std::size_t>;  // a step, and a call's place in its channel

  struct RankState {
    Commit commit;
    Phase phase = Phase::between;
    int step = -1;
    int next_call = 0;
    bool dead = false;
    bool waits = false;
    bool promised = false;
    bool retracts = false;
    std::uint64_t points = 0;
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
    const bool all_object = pick(4) == 0;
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
      made.objects.push_back(all_object || pick(8) == 0);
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
    for (const Rank party : drained ? parties_of(channel) : std::vector<Rank>{}) {
      const Commit& its = ranks_[party].commit;
      EXPECT_TRUE(its.sealed() || its.decision() == Decision::lost) << "it would take drained data for real";
    }
  }

  bool calls_have_finished(RankState& state) {
    std::erase_if(state.open, [&](const Made& call) {
      return made_[call] == parties_of(std::get<Channel>(call)).size();
    });
    return state.open.empty();
  }

  void strike(Rank victim) {
    const int kind = pick(boards_.hosts() > 1 ? 3 : 1);
    for (Rank rank = 0; rank < size_; ++rank) {
      ranks_[rank].dead |=
          kind == 0 ? rank == victim : kind == 1 && boards_.host_of(rank) == boards_.host_of(victim);
    }
    if (kind != 0) {
      boards_.cut_off(boards_.host_of(victim));
    }
  }

  // The threads of a rank's courier.
  bool carry(Rank rank) {
    const int host = pick(boards_.hosts());
    return host == boards_.host_of(rank) ? !ranks_[rank].dead && boards_.watch(rank)
                                         : boards_.deliver(rank, host);
  }

  void fail(Rank rank, bool own_fault) {
    RankState& state = ranks_[rank];
    state.commit.fail(own_fault);
    boards_.tell(rank);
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
        state.retracts = state.promised && scripts_.at(state.step + 1).objects[rank];
        if (std::exchange(state.promised, false)) {
          boards_.board_of(rank).take_stance(rank, {++state.points, state.retracts});
          boards_.tell(rank);
        }
        state.retracts ? void(state.phase = Phase::objecting) : begin(rank, state);
        return true;
      case Phase::objecting:
        return await_objections(rank, state);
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

  void begin(Rank rank, RankState& state) {
    boards_.begin(rank, ++state.step + 1);
    state.commit.begin();
    state.next_call = 0;
    state.waits = false;
    state.counts.clear();
    state.phase = Phase::running;
  }

  bool await_objections(Rank rank, RankState& state) {
    const std::optional<bool> all = boards_.board_of(rank).all_object(state.points);
    if (!all) {
      return false;
    }
    const int step = state.step + 1;
    EXPECT_EQ(*all, std::ranges::count(scripts_.at(step).objects, true) == size_);
    // Ranks that meet wait until all have come.
    if (*all && met_.at(step).insert(rank).second) {
      return true;
    }
    if (*all && std::ssize(met_.at(step)) < size_) {
      return false;
    }
    state.retracts = !*all;
    retracted_.at(step) |= state.retracts;
    begin(rank, state);
    return true;
  }

  bool run_on(Rank rank, RankState& state) {
    const Script& script = scripts_.at(state.step);
    if (state.next_call == script.fails_at[rank]) {
      fail(rank, true);
      return true;
    }
    if (state.next_call == script.leaves_at[rank]) {
      if (!calls_have_finished(state)) {
        return false;
      }
      state.commit.look_ahead(boards_.hosts() > 1 && pick(8) != 0, state.retracts, 0);
      state.commit.vote(1, 0, true);
      boards_.tell(rank);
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
      fail(rank, false);
    } else if (notice.channel.kind == Channel::Kind::gated) {
      boards_.tell(rank, true);
      state.gate = notice.channel;
      state.phase = Phase::at_gate;
    } else {
      boards_.tell(rank);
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
      fail(rank, false);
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
      state.promised = state.commit.all_promise();
      state.phase = Phase::between;
    } else if (std::holds_alternative<Lost>(advice)) {
      fail(rank, false);
    } else {
      EXPECT_TRUE(std::holds_alternative<Wait>(advice));
      // Its patience runs out at any moment.
      return state.commit.decision() == Decision::none && pick(8) == 0 && boards_.tell(rank, true);
    }
    return true;
  }

  void check(bool has_death) {
    ASSERT_TRUE(has_death || finished()) << "the ranks wait for each other";
    for (int step = 0; step < kSteps; ++step) {
      int committed = 0;
      int lost = 0;
      int dropped = 0;
      int retracted = 0;
      for (Rank rank = 0; rank < size_; ++rank) {
        if (step < std::ssize(ranks_[rank].outcomes)) {
          const std::optional<Fault> fault = ranks_[rank].outcomes[step];
          const Script& script = scripts_.at(step);
          const bool drops = fault.value_or(Fault::none) != Fault::none && fault != Fault::retracted;
          ++(fault ? lost : committed);
          retracted += fault == Fault::retracted ? 1 : 0;
          dropped += drops ? 1 : 0;
          EXPECT_TRUE(!drops || script.fails_at[rank] >= 0 ||
                      script.leaves_at[rank] < std::ssize(script.calls));
          EXPECT_TRUE(fault || script.fails_at[rank] < 0 || script.fails_at[rank] > script.leaves_at[rank]);
        }
      }
      EXPECT_TRUE(committed == 0 || (lost == 0 && !drained_in_.at(step) && !retracted_.at(step)));
      EXPECT_TRUE(retracted == 0 || (retracted == lost && retracted_.at(step) && !drained_in_.at(step)));
      EXPECT_TRUE(has_death || lost == 0 || dropped + retracted > 0);
    }
    for (const auto& [call, count] : made_) {
      EXPECT_TRUE(has_death || count == parties_of(std::get<Channel>(call)).size());
    }
  }

  std::mt19937_64 random_;
  int size_;
  MirroredBoards boards_;
  std::array<std::vector<Rank>, 2> groups_;
  std::vector<RankState> ranks_;
  std::array<Script, kSteps> scripts_;
  std::map<Made, std::size_t> made_;  // by how many ranks
  std::array<bool, kSteps> drained_in_{};
  std::array<bool, kSteps> retracted_{};
  std::array<std::set<Rank>, kSteps> met_;
};

TEST(CommitSimulation, RanksAgreeOnEveryStepAndLeaveNoCallOpen) {
  const std::uint64_t schedules = schedule_count();
  for (std::uint64_t seed = 0; seed < schedules && !HasFailure(); ++seed) {
    SCOPED_TRACE("seed " + std::to_string(seed));
    Simulation(seed, 1, 1 + static_cast<int>(seed % kMaxRanks)).run();
  }
}

TEST(CommitSimulation, HostsNeverDecideAStepDifferently) {
  const std::uint64_t schedules = schedule_count() / 2;
  for (std::uint64_t seed = 0; seed < schedules && !HasFailure(); ++seed) {
    SCOPED_TRACE("seed " + std::to_string(seed));
    Simulation(seed, 2 + static_cast<int>(seed % 2), 1 + static_cast<int>(seed / 2 % 2)).run();
  }
}

}  // namespace
}  // namespace instep::step
