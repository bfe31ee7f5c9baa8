// Random programs that are correct by construction, and faults to plant in them.
#pragma once

#include <numeric>
#include <random>

#include "judge/host.hpp"

namespace instep::judge {

// The standard's distributions differ between libraries, and a seed must replay everywhere.
class Dice {
 public:
  explicit Dice(std::uint64_t seed) : bits_(seed) {}
  int below(std::size_t limit) { return static_cast<int>(bits_() % limit); }
  bool one_in(int chances) { return below(chances) == 0; }
  template <typename T>
  void shuffle(std::vector<T>& items) {
    for (std::size_t left = items.size(); left > 1; --left) {
      std::swap(items[left - 1], items[below(left)]);
    }
  }

 private:
  std::mt19937_64 bits_;
};

enum class Fault : std::uint8_t { none, other_call, skipped_call, cycle, exits, raises, killed, stalls };

struct Step {
  enum class Kind : std::uint8_t { call, wait, pause, start_thread, fault };

  Kind kind = Kind::call;
  int id = 0;  // pairs a wait with its call
  int group = 0;
  journal::Call call;
  int shape = 0;  // collectives match if this does, however their descriptions differ
  bool async = false;
  Duration pause{};
};

struct Program {
  int size = 0;
  bool device = false;                                    // its backend behaves as NCCL does
  std::vector<std::vector<Rank>> groups;                  // the default group is first
  std::vector<std::array<std::vector<Step>, 2>> threads;  // of each rank
  bool any_source = false;
  Fault fault = Fault::none;
  Rank culprit = 0;
};

// All calls are drawn in one order, which each thread follows, and a wait comes anywhere after its call. So
// the first unfinished call can always finish. Second threads have the last group to themselves.
class Generator {
 public:
  Generator(std::uint64_t seed, Fault fault) : dice_(seed) {
    program_ = {.size = 2 + dice_.below(7), .device = dice_.one_in(5), .fault = fault};
    program_.threads.resize(program_.size);
    active_.assign(program_.size, true);
    const bool threaded = dice_.one_in(3);
    const int shared = 1 + dice_.below(4);
    for (int group = 0; group < shared + (threaded ? 1 : 0); ++group) {
      add_group(group);
    }
    for (Rank rank = 0; threaded && rank < program_.size; ++rank) {
      steps(rank, 0).push_back({.kind = Step::Kind::start_thread});
    }
    const int turns = 3 + dice_.below(20);
    const int crossing = dice_.below(turns / 2);
    for (int turn = 0; turn < turns; ++turn) {
      if (fault == Fault::cycle && turn == crossing) {
        add_cycle(shared);
      }
      const int thread = threaded && turn > 0 && dice_.one_in(3) ? 1 : 0;
      add_exchange(thread == 1 ? shared : dice_.below(shared), thread);
      add_waits_and_pauses(false);
      if (turn > turns / 2 && dice_.one_in(3)) {
        active_[dice_.below(program_.size)] = false;
      }
    }
    add_waits_and_pauses(true);
    if (fault != Fault::none && fault != Fault::cycle) {
      plant(fault);
    }
  }

  [[nodiscard]] const Program& program() const { return program_; }

 private:
  std::vector<Step>& steps(Rank rank, int thread) { return program_.threads[rank][thread]; }

  void add_call(Rank rank, int thread, Step step, bool waited = true) {
    step.id = ++ids_;
    steps(rank, thread).push_back(step);
    if (!step.async) {
      steps(rank, thread).push_back({.kind = Step::Kind::wait, .id = step.id});
    } else if (waited) {
      unwaited_.push_back({rank, thread, step.id});
    }
  }

  void add_group(int group) {
    std::vector<Rank> members(program_.size);
    std::iota(members.begin(), members.end(), 0);
    if (group != 0) {
      dice_.shuffle(members);
      members.resize(2 + dice_.below(program_.size - 1));
    }
    program_.groups.push_back(members);
    for (const Rank rank : members) {
      add_call(rank, 0,
               {.group = group, .call = {.op = group == 0 ? Op::init_process_group : Op::new_group}});
    }
  }

  void add_exchange(int group, int thread) {
    const std::vector<Rank>& members = program_.groups[group];
    std::vector<Rank> places;
    for (Rank place = 0; place < std::ssize(members); ++place) {
      if (active_[members[place]]) {
        places.push_back(place);
      }
    }
    if (places.size() == members.size() && (!std::exchange(has_collective_, true) || !dice_.one_in(3))) {
      add_collective(group, thread);
    } else if (places.size() >= 2) {
      dice_.shuffle(places);
      add_messages(group, thread, places);
    }
  }

  void add_collective(int group, int thread) {
    const std::vector<Rank>& members = program_.groups[group];
    const int shape = dice_.below(5);
    for (Rank place = 0; place < std::ssize(members); ++place) {
      std::vector<std::uint64_t> sent(members.size());
      std::iota(sent.begin(), sent.end(), 0);
      const std::vector<std::uint64_t> expected(members.size(), place);
      const std::array<journal::Call, 5> calls{{
          {.op = Op::barrier},
          {.op = Op::all_reduce, .dtype = journal::DType::float32, .count = 8},
          {.op = Op::all_reduce, .dtype = journal::DType::float32, .count = 9},
          {.op = Op::broadcast,
           .dtype = dice_.one_in(4) ? journal::DType::int32 : journal::DType::float32,
           .root = 1,
           .count = 8},
          {.op = Op::all_to_all,
           .uneven = true,
           .count = 8,
           .parts = journal::balance(place, sent, expected)},
      }};
      add_call(members[place], thread,
               {.group = group, .call = calls[shape], .shape = shape, .async = dice_.one_in(3)});
    }
  }

  // The first of `places` receives.
  void add_messages(int group, int thread, const std::vector<Rank>& places) {
    const std::vector<Rank>& members = program_.groups[group];
    const bool any = !program_.device && dice_.one_in(3);
    program_.any_source |= any;
    // A recv from any rank has a tag of its own, or it could take a later message.
    const std::uint64_t tag = any ? 100 + ids_ : dice_.below(program_.device ? 1 : 3);
    const int senders = 1 + dice_.below(places.size() - 1);
    for (int sender = 1; sender <= senders; ++sender) {
      const auto count = 1 + static_cast<std::uint64_t>(dice_.below(8));
      add_call(members[places[sender]], thread,
               {.group = group,
                .call = {.op = Op::send, .root = places[0], .count = count, .parts = tag},
                .async = dice_.one_in(2)});
      const Rank source = any && !(sender == 1 && dice_.one_in(3)) ? journal::kAnyRank : places[sender];
      add_call(members[places[0]], thread,
               {.group = group,
                .call = {.op = Op::recv, .root = source, .count = 8, .parts = tag},
                .async = dice_.one_in(2)});
    }
    if (!program_.device && dice_.one_in(8)) {
      const Rank source = dice_.one_in(2) ? journal::kAnyRank : places[1];
      add_call(
          members[places[0]], thread,
          {.group = group, .call = {.op = Op::recv, .root = source, .parts = kUnanswered}, .async = true},
          false);
    }
  }

  void add_waits_and_pauses(bool all) {
    dice_.shuffle(unwaited_);
    for (; !unwaited_.empty() && (all || !dice_.one_in(3)); unwaited_.pop_back()) {
      const auto [rank, thread, id] = unwaited_.back();
      steps(rank, thread).push_back({.kind = Step::Kind::wait, .id = id});
    }
    if (dice_.one_in(4)) {
      const Rank rank = dice_.below(program_.size);
      const int thread = steps(rank, 1).empty() ? 0 : dice_.below(2);
      steps(rank, thread).push_back({.kind = Step::Kind::pause, .pause = 1ms * dice_.below(900)});
    }
  }

  // The culprit makes two calls in the wrong order: barriers in two groups, or its half of an exchange.
  void add_cycle(int shared_groups) {
    const int group = dice_.below(shared_groups);
    const std::vector<Rank>& members = program_.groups[group];
    program_.culprit = members[0];
    if (group == 0) {
      for (const Rank rank : {0, 1}) {
        add_call(rank, 0, {.call = {.op = Op::send, .root = 1 - rank, .parts = 50}});
        add_call(rank, 0, {.call = {.op = Op::recv, .root = 1 - rank, .parts = 50}});
      }
      return;
    }
    add_call(program_.culprit, 0, {.group = 0});
    for (const Rank rank : members) {
      add_call(rank, 0, {.group = group});
    }
    for (Rank rank = 0; rank < program_.size; ++rank) {
      if (rank != program_.culprit) {
        add_call(rank, 0, {.group = 0});
      }
    }
  }

  // At a call of a main thread that another rank needs.
  void plant(Fault fault) {
    std::vector<std::pair<Rank, std::size_t>> spots;
    const bool changes_call = fault == Fault::other_call || fault == Fault::skipped_call;
    for (Rank rank = 0; rank < program_.size; ++rank) {
      for (std::size_t at = 1; at < steps(rank, 0).size(); ++at) {
        const Step& step = steps(rank, 0)[at];
        if (step.kind == Step::Kind::call && step.call.parts != kUnanswered &&
            !(changes_call && step.call.op == Op::new_group) &&
            !(fault == Fault::other_call && step.call.point_to_point())) {
          spots.emplace_back(rank, at);
        }
      }
    }
    const auto [rank, at] = spots[dice_.below(spots.size())];
    program_.culprit = rank;
    std::vector<Step>& own = steps(rank, 0);
    if (fault == Fault::other_call) {
      own[at].call = {.op = dice_.one_in(2) ? Op::all_reduce : Op::all_gather, .count = 77};
      own[at].shape = -1;
    } else if (fault == Fault::skipped_call) {
      std::erase_if(own, [id = own[at].id](const Step& step) { return step.id == id; });
    } else {
      own[at] = {.kind = Step::Kind::fault};
    }
  }

  static constexpr std::uint64_t kUnanswered = 99;

  Dice dice_;
  Program program_;
  std::vector<bool> active_;
  std::vector<std::tuple<Rank, int, int>> unwaited_;
  int ids_ = 0;
  bool has_collective_ = false;
};

}  // namespace instep::judge
