// What really becomes of a simulated program's calls. It shares no code with the ledger, which it checks.
#pragma once

#include "judge/program.hpp"

namespace instep::judge {

struct Work {
  enum class State : std::uint8_t { open, done, failed };

  Rank rank = 0;
  const Step* step = nullptr;
  Serial serial{};
  State state = State::open;
  Rank source = journal::kAnyRank;
  std::size_t number = 0;

  [[nodiscard]] bool setup() const { return step->call.op >= Op::init_process_group; }
};

class Network {
 public:
  explicit Network(const Program& program) : program_(program), gone_(program.size) {}

  // Returns the recv that the call has completed, if any.
  const Work* submit(Work& work) {
    const Step& step = *work.step;
    if (step.call.point_to_point()) {
      return pair(work);
    }
    work.number = made_[{work.rank, step.group}]++;
    std::vector<Work*>& round = rounds_[{step.group, work.number}];
    round.push_back(&work);
    if (round.size() == program_.groups[step.group].size()) {
      const bool same =
          std::ranges::all_of(round, [&](const Work* other) { return other->step->shape == step.shape; });
      const Work::State mismatch = program_.device ? Work::State::open : Work::State::failed;
      for (Work* other : round) {
        other->state = same ? Work::State::done : mismatch;
      }
    }
    return nullptr;
  }

  void depart(Rank rank) {
    gone_[rank] = true;
    // A device works off its stream before its process ends.
    std::erase_if(unpaired_, [&](const Work* work) { return work->rank == rank && !program_.device; });
  }

  // Neither a store nor NCCL notices that a peer has gone.
  Work::State poll(const Work& work) {
    const bool blind = program_.device || work.setup();
    return work.state == Work::State::open && !blind && stranded(work) ? Work::State::failed : work.state;
  }

 private:
  [[nodiscard]] Rank peer_of(const Work& work) const {
    const Rank place = work.step->call.root;
    return place == journal::kAnyRank ? place : program_.groups[work.step->group][place];
  }

  const Work* pair(Work& work) {
    for (Work* other : unpaired_) {
      Work& send = work.step->call.op == Op::send ? work : *other;
      Work& recv = work.step->call.op == Op::send ? *other : work;
      if (send.step->call.op == Op::send && recv.step->call.op == Op::recv &&
          send.step->group == recv.step->group && send.step->call.parts == recv.step->call.parts &&
          peer_of(send) == recv.rank && (peer_of(recv) == send.rank || peer_of(recv) == journal::kAnyRank)) {
        const std::vector<Rank>& members = program_.groups[send.step->group];
        recv.source = static_cast<Rank>(std::ranges::find(members, send.rank) - members.begin());
        send.state = recv.state = Work::State::done;
        std::erase(unpaired_, other);
        return &recv;
      }
    }
    unpaired_.push_back(&work);
    return nullptr;
  }

  bool stranded(const Work& work) {
    const std::vector<Rank>& members = program_.groups[work.step->group];
    if (!work.step->call.point_to_point()) {
      return std::ranges::any_of(members, [&](Rank rank) {
        return gone_[rank] && made_[{rank, work.step->group}] <= work.number;
      });
    }
    if (peer_of(work) != journal::kAnyRank) {
      return gone_[peer_of(work)];
    }
    return std::ranges::all_of(members, [&](Rank rank) { return rank == work.rank || gone_[rank]; });
  }

  const Program& program_;
  std::vector<bool> gone_;
  std::map<std::pair<Rank, int>, std::size_t> made_;
  std::map<std::pair<int, std::size_t>, std::vector<Work*>> rounds_;
  std::vector<Work*> unpaired_;
};

}  // namespace instep::judge
