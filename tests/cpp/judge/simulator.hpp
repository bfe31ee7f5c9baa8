// Runs a program's threads in a random order, and shows the judge what a supervisor would see of them.
#pragma once

#include <csignal>

#include "judge/network.hpp"

namespace instep::judge {

class Simulator {
 public:
  static constexpr auto kTimeout = 60s;

  struct Result {
    std::optional<Verdict> verdict;
    bool noticed = false;
    bool finished = false;  // every process has ended
    // A device's waits are out of sight, and Gloo does not say which of two sends met an unawaited recv.
    bool partly_unseen = false;
    Duration took{};
  };

  Simulator(const Program& program, std::uint64_t seed)
      : program_(program),
        dice_(~seed),
        host_(program.size, kTimeout),
        network_(program),
        ranks_(program.size) {
    for (int group = 1; group < std::ssize(program.groups); ++group) {
      host_.ledger.add_group(id_of(group), std::to_string(group), program.groups[group], kTimeout);
    }
    for (Rank rank = 0; rank < program.size; ++rank) {
      host_.ledger.join(rank);
      ranks_[rank].threads[0].running = true;
      order_.push_back(rank);
    }
  }

  Simulator(const Simulator&) = delete;
  Simulator& operator=(const Simulator&) = delete;
  virtual ~Simulator() = default;

  Result run() {
    Result result{.partly_unseen = program_.device || (on_gloo_ && program_.any_source)};
    const Time start = moved_at_ = host_.now;
    while (result.took < 20 * kTimeout) {
      // Nothing moves in a job that has been still for this long, so its time may pass faster.
      host_.now += host_.now - moved_at_ > 3s ? Duration(20s) : kTurn;
      result.took = host_.now - start;
      take_turn();
      result.finished =
          std::ranges::all_of(host_.facts, [](const RankFacts& facts) { return facts.ending.has_value(); });
      Opinion opinion = look(result.finished);
      result.verdict = std::move(opinion.verdict);
      result.noticed |= opinion.notice.has_value();
      if (result.verdict || result.finished) {
        break;
      }
    }
    return result;
  }

 protected:
  virtual Opinion look(bool /*finished*/) {
    Opinion opinion = host_.examine();
    if (opinion.verdict || (opinion.waiting_since && host_.now - sampled_at_ >= 100ms)) {
      sample(0, program_.size);
      // A healthy job must not get a verdict at the first look either.
      opinion = opinion.verdict && program_.fault == Fault::none ? opinion : host_.examine();
    }
    return opinion;
  }

  using Cause = journal::Raised::Cause;
  using Type = Record::Kind;

  // What a program does with an error.
  enum class Habit : std::uint8_t { raises, destroys_first, barrier_first, exits };

  struct Thread {
    bool running = false;
    std::size_t next = 0;
    bool asleep = false;
    Time resumes_at;
  };
  struct Process {
    std::array<Thread, 2> threads;
    std::map<int, Work> works;
    Time drained_at;
    std::optional<Time> ends_at;
    int status = 0;
  };

  static GroupId id_of(int group) { return GroupId{static_cast<std::uint32_t>(group + 1)}; }

  void take_turn() {
    for (int rounds = 1 + dice_.below(8); rounds > 0; --rounds) {
      dice_.shuffle(order_);
      for (const Rank rank : order_) {
        for (int moves = dice_.below(6); moves > 0; --moves) {
          advance(rank, ranks_[rank].threads[1].running ? dice_.below(2) : 0);
        }
        if (dice_.one_in(8) || host_.now - ranks_[rank].drained_at >= kGrace - 2 * kTurn) {
          host_.drain(rank);
          ranks_[rank].drained_at = host_.now;
        }
      }
    }
  }

  void sample(Rank first, Rank end) {
    sampled_at_ = host_.now;
    for (Rank rank = first; rank < end; ++rank) {
      RankFacts& facts = host_.facts[rank];
      if (!facts.ending) {
        const auto& [main, second] = ranks_[rank].threads;
        const bool joins = second.running && main.next == program_.threads[rank][0].size();
        facts.sampled_at = host_.now;
        facts.measured = true;
        facts.threads = {joins ? joining(facts.pid) : in_script(facts.pid)};
        if (second.running) {
          facts.threads.push_back(in_script(thread_id(rank, 1)));
        }
        host_.drain(rank);
      }
    }
  }

  void advance(Rank rank, int index) {
    Process& process = ranks_[rank];
    Thread& thread = process.threads[index];
    const std::vector<Step>& steps = program_.threads[rank][index];
    if (process.ends_at && host_.now >= *process.ends_at && !host_.facts[rank].ending) {
      host_.end(rank, process.status);
    }
    if (!thread.running || host_.now < thread.resumes_at) {
      return;
    }
    if (thread.next < steps.size()) {
      thread.next += perform(rank, index, steps[thread.next]) ? 1 : 0;
    } else if (index == 1) {
      thread.running = false;
    } else if (!process.threads[1].running) {
      leave(rank, 0, dice_.one_in(2));
    }
  }

  bool perform(Rank rank, int index, const Step& step) {
    Thread& thread = ranks_[rank].threads[index];
    switch (step.kind) {
      case Step::Kind::call:
        call(rank, index, step);
        break;
      case Step::Kind::wait:
        return wait(rank, index, ranks_[rank].works.at(step.id));
      case Step::Kind::pause:
        thread.resumes_at = host_.now + step.pause;
        break;
      case Step::Kind::start_thread:
        ranks_[rank].threads[1].running = true;
        break;
      case Step::Kind::fault:
        commit_fault(rank);
    }
    moved_at_ = host_.now;
    return true;
  }

  void call(Rank rank, int index, const Step& step) {
    Work& work = ranks_[rank].works[step.id] = {rank, &step};
    const Lane lane = program_.device ? Lane::device : Lane::cpu;
    work.serial = host_.write(rank, {.lane = work.setup() ? Lane::setup : lane,
                                     .blocking = !work.setup() && (!step.async || program_.device),
                                     .group = id_of(step.group),
                                     .call = step.call,
                                     .site = {1, static_cast<std::uint32_t>(step.id)},
                                     .thread = thread_id(rank, index)});
    if (const Work* recv = network_.submit(work); recv != nullptr && !on_gloo_) {
      note_source(*recv);
    }
  }

  void note_source(const Work& work) {
    if (work.step->call.root == journal::kAnyRank) {
      host_.write(work.rank, {.kind = Type::received,
                              .group = id_of(work.step->group),
                              .call = {.root = work.source},
                              .subject = work.serial});
    }
  }

  bool wait(Rank rank, int index, const Work& work) {
    Thread& thread = ranks_[rank].threads[index];
    const auto note = [&](Type kind) {
      host_.write(rank, {.kind = kind,
                         .group = id_of(work.step->group),
                         .subject = work.serial,
                         .thread = thread_id(rank, index)});
    };
    const Work::State state = network_.poll(work);
    if (state == Work::State::open) {
      if ((work.setup() || !program_.device) && !std::exchange(thread.asleep, true)) {
        note(Type::wait_began);
      }
      return false;
    }
    if (state == Work::State::done && on_gloo_) {
      note_source(work);
    }
    if (std::exchange(thread.asleep, false)) {
      note(Type::wait_ended);
    }
    if (state == Work::State::failed) {
      note(Type::wait_failed);
      unwind(rank, Cause::echo);
    }
    moved_at_ = host_.now;
    return true;
  }

  void commit_fault(Rank rank) {
    if (program_.fault == Fault::exits) {
      leave(rank, 0, dice_.one_in(2));
    } else if (program_.fault == Fault::raises) {
      unwind(rank, Cause::own);
    } else if (program_.fault == Fault::stalls) {
      ranks_[rank].threads[0].resumes_at = os::kNever;
    } else {
      halt(rank);
      host_.end(rank, std::nullopt, SIGKILL);
    }
  }

  void unwind(Rank rank, Cause cause) {
    if (habit_ == Habit::exits && cause == Cause::echo) {
      return leave(rank, 1, false);
    }
    if (habit_ == Habit::barrier_first && !program_.device) {
      host_.write(rank, {.blocking = true, .group = kDefaultGroup, .thread = thread_id(rank, 0)});
      cause = cause == Cause::own ? Cause::own_before_echo : cause;
    }
    if (habit_ == Habit::destroys_first) {
      close_groups(rank, true, false);
    }
    host_.raise(rank, cause, cause == Cause::echo ? "DistBackendError" : "ValueError");
    leave(rank, 1, false);
  }

  void leave(Rank rank, int status, bool destroys) {
    if (destroys) {
      close_groups(rank, false, false);
    }
    host_.write(rank, {.kind = Type::exiting});
    close_groups(rank, host_.facts[rank].raised.has_value(), true);
    halt(rank);
    ranks_[rank].status = status;
    ranks_[rank].ends_at = host_.now + 1ms * dice_.below(700);
  }

  void close_groups(Rank rank, bool unwinding, bool at_exit) {
    for (auto group = static_cast<int>(program_.groups.size()); group-- > 0;) {
      if (std::ranges::any_of(ranks_[rank].works,
                              [&](const auto& work) { return work.second.step->group == group; })) {
        host_.write(
            rank, {.kind = Type::closed, .unwinding = unwinding, .at_exit = at_exit, .group = id_of(group)});
      }
    }
  }

  void halt(Rank rank) {
    ranks_[rank].threads[0].running = ranks_[rank].threads[1].running = false;
    network_.depart(rank);
    moved_at_ = host_.now;
  }

  const Program& program_;
  Dice dice_;
  Host host_;
  Network network_;
  std::vector<Process> ranks_;
  std::vector<Rank> order_;
  Time moved_at_;
  Time sampled_at_;
  const Habit habit_ = static_cast<Habit>(dice_.below(4));
  const bool on_gloo_ = dice_.one_in(2);  // which names the source of a message only in its wait
};

}  // namespace instep::judge
