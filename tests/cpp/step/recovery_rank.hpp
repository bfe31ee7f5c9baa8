// A simulated rank: its main thread, as in python/instep/job, and its donor, as in resuming/_donor.py. Each
// move is short enough for a kill to come between any two things that another process can see.
#pragma once

#include <algorithm>
#include <cstring>
#include <random>

#include "instep/step/commit.hpp"
#include "instep/step/hand_over.hpp"
#include "instep/step/resume_point.hpp"
#include "step/recovery_history.hpp"

namespace instep::step::recovery {

using namespace std::chrono_literals;

// What outlasts an attempt.
struct Run {
  int pick(int count) { return static_cast<int>(random() % count); }

  std::minstd_rand random;
  int size = 0;
  std::array<int, kMaxRanks> batches{};
  std::uint64_t points_without_step = 0;  // a bit for each, as where an epoch ends
  bool drops_copy = false;                // as for a large one
  History history;
  std::optional<Copy> copy;
  journal::Reach sealed = journal::kFirstReach;
  os::Time now{};
};

// What the ranks of one attempt share.
struct World {
  struct Arrival {
    Point point = 0;
    std::array<Standing, 2> standings{};
  };

  Run& run;
  Board board;
  std::span<Shelf> shelves;
  HandOver hand_over{run.sealed};
  std::optional<Copy> copy = run.copy;
  std::array<Arrival, kMaxRanks> arrivals{};
  std::vector<StepId> steps;
  bool broken = false;
  int willing = 0;  // ranks that have offered their state
};

class SimulatedRank {
 public:
  SimulatedRank(World& world, Rank rank)
      : world_(world),
        run_(world.run),
        commit_(world.board, rank, [](journal::GroupId) { return std::vector<Rank>{}; }),
        own_{.rank = rank} {}

  // Each returns whether the thread could do anything.
  bool move_main() {
    return runs() && main_ != Main::left && (writing_ || run_.now >= main_sleeps_until) && train();
  }
  bool move_donor() {
    return runs() && !writing_ && (world_.broken || main_ == Main::left) && run_.now >= donor_sleeps_until &&
           hand_over();
  }
  // The main thread gets an exception.
  void raise() {
    if (main_ != Main::left && !writing_) {
      main_ = Main::left;
      raised = true;
    }
  }

  [[nodiscard]] bool finished() const { return main_ == Main::left && !raised && donor_ == Donor::done; }
  [[nodiscard]] bool gives() const { return donor_ >= Donor::reading && donor_ != Donor::done; }
  [[nodiscard]] bool could_give() const { return !dead && !updating_; }
  [[nodiscard]] bool has_offered() const { return has_offered_; }
  [[nodiscard]] std::uint64_t step_count() const { return step_count_; }

  bool dead = false;
  bool stopped = false;
  bool raised = false;
  os::Time main_sleeps_until{};
  os::Time donor_sleeps_until{};
  int records_from_votes = 0;  // in the copy that it has given

 private:
  enum class Main : std::uint8_t {
    starting,
    restoring,
    noting,
    arriving,
    meeting,
    running,
    noting_vote,
    voting,
    deciding,
    updating,
    settling,
    left
  };
  enum class Donor : std::uint8_t { idle, holding, running_on, offering, reading, depositing, given, done };
  using Stage = journal::Offer::Stage;

  [[nodiscard]] bool runs() const { return !dead && !stopped; }
  [[nodiscard]] journal::Reach reach() const { return journal::kFirstReach + step_count_; }
  [[nodiscard]] bool has_batch() const { return own_.taken < run_.batches.at(own_.rank); }
  [[nodiscard]] Own after_step() const {
    return {own_.rank, own_.point + 1, step_, own_.taken + (has_batch() ? 1 : 0)};
  }

  void put(Point point, std::uint64_t step_count, bool at_vote, const Own& own) {
    const std::array parts{std::string_view(reinterpret_cast<const char*>(&own), sizeof(own))};
    world_.shelves[own_.rank].put(point, step_count, at_vote, parts);
  }

  // It takes two moves, between which the place holds nothing of use. Returns whether it is done.
  bool write(Point point, bool at_vote, const Own& own) {
    writing_ = !writing_;
    put(point, writing_ ? UINT64_MAX : step_count_, at_vote, own);
    return !writing_;
  }

  bool go(Main next) {
    main_ = next;
    return true;
  }
  bool echo() {
    raise();
    return true;
  }

  bool train() {
    switch (main_) {
      case Main::starting:
        world_.hand_over.add(own_.rank);
        world_.arrivals.at(own_.rank).point = 1;
        return go(Main::restoring);
      case Main::restoring:
        return all_have_reached(1) ? restore() : world_.broken && echo();
      case Main::noting:
        return note_point();
      case Main::arriving:
        world_.arrivals.at(own_.rank).standings.at(own_.point % 2) = {own_.after, has_batch() ? 1U : 0U,
                                                                      true};
        world_.arrivals.at(own_.rank).point = world_.broken ? own_.point - 1 : own_.point;
        return go(Main::meeting);
      case Main::meeting:
        return all_have_reached(own_.point) ? follow_plan() : world_.broken && echo();
      case Main::running:
        return has_batch() && run_.pick(16) == 0 ? fail(true) : go(Main::noting_vote);
      case Main::noting_vote:
        return !write(own_.point, true, after_step()) || (world_.broken ? echo() : go(Main::voting));
      case Main::voting:
        commit_.vote(1, 0, false);
        return go(Main::deciding);
      case Main::updating:
        own_ = after_step();
        --own_.point;
        ++step_count_;
        updating_ = false;
        return go(Main::noting);
      default:
        return follow_advice();
    }
  }

  [[nodiscard]] bool all_have_reached(Point point) const {
    return std::ranges::all_of(std::span(world_.arrivals).first(run_.size),
                               [&](const World::Arrival& arrival) { return arrival.point >= point; });
  }

  bool restore() {
    own_.point = 1;
    if (world_.copy) {
      run_.history.check_restored(*world_.copy, own_.rank);
      own_ = world_.copy->ranks.at(own_.rank);
      own_.after = world_.copy->parameters;
      sealed_step_ = step_count_ = world_.copy->step_count;
      drops_copy_ = run_.drops_copy && own_.rank == 0 && run_.size > 1;
    }
    return go(Main::noting);
  }

  bool note_point() {
    Own own = own_;
    ++own.point;
    if (write(own.point, false, own)) {
      own_ = own;
      noted_step_ = step_count_;
      main_ = Main::arriving;
    }
    return true;
  }

  bool follow_plan() {
    std::array<Standing, kMaxRanks> standings{};
    std::ranges::transform(world_.arrivals, standings.begin(), [&](const World::Arrival& arrival) {
      return arrival.standings.at(own_.point % 2);
    });
    const Plan::Kind plan = plan_for(std::span(standings).first(run_.size)).kind;
    EXPECT_NE(plan, Plan::Kind::diverged) << "ranks meet with different parameters";
    if (step_count_ != sealed_step_ && std::exchange(drops_copy_, false) && world_.hand_over.unseal()) {
      run_.copy.reset();
    }
    if (plan == Plan::Kind::ran_out) {
      run_.history.expect_no_batch_missed(own_);
      return go(Main::left);
    }
    if ((run_.points_without_step >> own_.point % 64 & 1U) != 0) {
      return go(Main::noting);
    }
    if (steps_begun_ == world_.steps.size()) {
      world_.steps.push_back(run_.history.add_step(own_.after));
    }
    step_ = world_.steps[steps_begun_++];
    run_.history.enter(step_, own_, after_step().taken);
    commit_.begin();
    return go(Main::running);
  }

  bool fail(bool own_fault) {
    commit_.fail(own_fault);
    return go(Main::settling);
  }

  bool follow_advice() {
    const Advice advice = commit_.advise();
    if (std::holds_alternative<Committed>(advice)) {
      run_.history.learn(step_, Decision::committed);
      updating_ = !frozen_;
      return frozen_ ? echo() : go(Main::updating);
    }
    if (std::holds_alternative<Lost>(advice)) {
      return fail(false);
    }
    if (const auto* settled = std::get_if<Settled>(&advice)) {
      run_.history.learn(step_, Decision::lost);
      if (settled->fault != Settled::Fault::none) {
        run_.history.skip(own_.rank, own_.taken++);
      }
      return go(Main::noting);
    }
    EXPECT_TRUE(std::holds_alternative<Wait>(advice));
    return world_.broken && echo();
  }

  bool go(Donor next) {
    donor_ = next;
    donor_since_ = run_.now;
    return true;
  }
  [[nodiscard]] bool may_wait(os::Duration limit) const {
    return main_ != Main::left && run_.now - donor_since_ < limit;
  }
  bool leave(Stage stage) {
    world_.hand_over.offer(own_.rank, {stage, reach()}, run_.now);
    return go(Donor::done);
  }

  bool hand_over() {
    switch (donor_) {
      case Donor::idle:
        stage_ = main_ == Main::left && !raised ? Stage::at_rest : Stage::interrupted;
        return go(Donor::holding);
      case Donor::holding:
        if (((main_ == Main::voting || main_ == Main::deciding) && may_wait(3s)) ||
            (updating_ && may_wait(48s))) {
          return false;
        }
        frozen_ = true;
        return updating_ || step_count_ == sealed_step_ ? leave(Stage::unable) : go(Donor::running_on);
      case Donor::running_on:
        return stand_in();
      case Donor::offering:
        return offer();
      case Donor::reading:
        records_.push_back(Shelf::read(world_.shelves[records_.size()].descriptor()));
        return std::ssize(records_) < run_.size || go(Donor::depositing);
      case Donor::depositing:
        return deposit();
      case Donor::given:
        return leave(Stage::given);
      default:
        return false;
    }
  }

  bool stand_in() {
    if (noted_step_ != step_count_) {
      if (may_wait(2s)) {
        return false;
      }
      Own own = own_;
      put(++own.point, step_count_, false, own);
    }
    return go(Donor::offering);
  }

  bool offer() {
    const bool is_news = !std::exchange(has_offered_, true);
    world_.willing += is_news ? 1 : 0;
    const HandOver::Answer answer = world_.hand_over.offer(own_.rank, {stage_, reach()}, run_.now);
    return answer == HandOver::Answer::wait
               ? is_news
               : go(answer == HandOver::Answer::give ? Donor::reading : Donor::done);
  }

  bool deposit() {
    const std::optional<Recovery> plan = plan_recovery(records_, step_count_);
    if (!plan) {
      ADD_FAILURE() << "the shelves have no resume point for a donor's parameters";
      return leave(Stage::unable);
    }
    Copy copy{plan->point, step_count_, own_.after};
    for (Rank rank = 0; rank < run_.size; ++rank) {
      const OwnRecord& record = records_[rank].at(plan->records.at(rank));
      std::memcpy(&copy.ranks.at(rank), record.parts.at(0).data(), sizeof(Own));
      records_from_votes += record.at_vote ? 1 : 0;
    }
    if (!world_.hand_over.is_overtaken(own_.rank)) {
      run_.copy = copy;
      world_.hand_over.seal(reach());
    }
    return go(Donor::given);
  }

  World& world_;
  Run& run_;
  Commit commit_;
  Own own_;
  std::uint64_t step_count_ = 0;
  std::uint64_t sealed_step_ = 0;
  std::uint64_t noted_step_ = 0;

  Main main_ = Main::starting;
  std::size_t steps_begun_ = 0;
  StepId step_ = 0;
  bool writing_ = false;  // it holds the GIL meanwhile
  bool updating_ = false;
  bool drops_copy_ = false;

  Donor donor_ = Donor::idle;
  os::Time donor_since_{};
  Stage stage_ = Stage::unable;
  bool frozen_ = false;
  bool has_offered_ = false;
  std::vector<std::vector<OwnRecord>> records_;
};

}  // namespace instep::step::recovery
