// The judge's random programs, with their ranks on several hosts that answer late and share no clock.

#include "instep/cluster/inquiry.hpp"
#include "instep/cluster/witness.hpp"
#include "judge/simulated_faults.hpp"

namespace instep::judge {
namespace {

class SpreadSimulator : public Simulator {
 public:
  SpreadSimulator(const Program& program, std::uint64_t seed)
      : Simulator(program, seed),
        shape_(shape_for(program.size)),
        inquiry_(1, shape_, host_.policy),
        probes_(shape_.hosts) {
    for (int place = 0; place < shape_.hosts; ++place) {
      Ledger& ledger = ledgers_.emplace_back(program.size, kDefaultGroup, kTimeout);
      for (int group = 1; group < std::ssize(program.groups); ++group) {
        if (std::ranges::any_of(program.groups[group], [&](Rank it) { return here(place).contains(it); })) {
          ledger.add_group(id_of(group), std::to_string(group), program.groups[group], kTimeout, group);
        }
      }
      std::ranges::for_each(order_, [&](Rank rank) { ledger.join(rank); });
    }
    host_.ledger_of = [this](Rank rank) -> Ledger& { return ledgers_[rank / shape_.ranks_per_host]; };
  }

 private:
  cluster::Shape shape_for(int size) {
    int each = 1 + dice_.below(size / 2);
    while (size % each != 0) {
      --each;
    }
    return {size / each, each};
  }

  [[nodiscard]] cluster::Span here(int place) const {
    return {place * shape_.ranks_per_host, shape_.ranks_per_host};
  }

  Opinion look(bool finished) override {
    Opinion opinion;
    if (finished) {
      inquiry_.close();
    }
    // Where time passes in long strides, so many rounds fit in one.
    const int turns = finished ? 1000 : (host_.now - moved_at_ > 3s ? 8 : 1);
    for (int turn = 0; turn < turns && !opinion.verdict && !inquiry_.is_finished(); ++turn) {
      host_.now += turn == 0 ? 0ms : kTurn;
      exchange(opinion);
    }
    EXPECT_TRUE(!finished || opinion.verdict || inquiry_.is_finished());
    return opinion;
  }

  void exchange(Opinion& opinion) {
    if (host_.now >= inquiry_.next_round()) {
      std::ranges::copy(inquiry_.begin_round(host_.now), probes_.begin());
    }
    for (int place = 0; place < shape_.hosts; ++place) {
      if (!probes_[place] || dice_.one_in(4)) {
        continue;
      }
      const std::string letter = encode(answer(place, *std::exchange(probes_[place], {})), host_.now);
      const auto arrived = cluster::decode_from_host(letter, host_.now + 1ms * dice_.below(5));
      if (inquiry_.add(place, std::get<cluster::Report>(arrived.value()))) {
        const cluster::Findings findings = inquiry_.end_round(false);
        opinion.verdict = findings.ruling ? std::optional(findings.ruling->verdict) : std::nullopt;
        if (std::ranges::count(findings.words, false, &cluster::Word::is_warning) != 0) {
          opinion.notice.emplace();
        }
      }
    }
  }

  cluster::Report answer(int place, const cluster::Probe& probe) {
    const cluster::Span ranks = here(place);
    const cluster::WorldProbe question = probe.worlds.size() > 1 ? probe.worlds[1] : cluster::WorldProbe{1};
    if (question.testify) {
      sample(ranks.first, ranks.end());
    }
    const auto facts = std::span(host_.known).subspan(ranks.first, ranks.count);
    return {1,
            {{.world = cluster::kLaunch, .testimony = cluster::Testimony{}},
             cluster::answer(question, ledgers_[place], ranks, facts, host_.now)}};
  }

  cluster::Shape shape_;
  cluster::Inquiry inquiry_;
  std::deque<Ledger> ledgers_;
  std::vector<std::optional<cluster::Probe>> probes_;
};

Simulator::Result run_on_several_hosts(const Program& program, std::uint64_t seed) {
  return SpreadSimulator(program, seed).run();
}

INSTANTIATE_TEST_SUITE_P(SeveralHosts, Simulation, testing::Values(Setting{run_on_several_hosts, 3000}));

}  // namespace
}  // namespace instep::judge
