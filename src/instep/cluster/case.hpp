// The coordinator's judgement of one world: when to ask the hosts for details, and what those show.
#pragma once

#include "instep/cluster/comparison.hpp"
#include "instep/cluster/messages.hpp"
#include "instep/judge/judge.hpp"

namespace instep::cluster {

struct Shape {
  int hosts = 0;
  int ranks_per_host = 0;
};

struct Findings {
  std::optional<Ruling> ruling;
  std::vector<Word> words;
};

class Case {
 public:
  Case(WorldKey world, Shape shape) : world_(world), shape_(shape), reports_(shape.hosts) {}

  void begin_round(const judge::Policy& policy, Time now);
  [[nodiscard]] WorldProbe probe_for(int host) const;
  void add(int host, WorldReport report) { reports_[host] = std::move(report); }
  // Unless it `may_judge`, it only notes what there will be to hear.
  void end_round(const judge::Policy& policy, bool may_judge, Findings& findings);

  // The next round asks for details.
  void call_hearing() { hearing_due_ = true; }
  // Evidence is waiting to be heard, or to grow old enough.
  [[nodiscard]] bool is_pending() const { return !closed_ && (hearing_due_ || comparison_.is_searching()); }
  // The next round need not wait for time to pass.
  [[nodiscard]] bool is_in_a_hurry() const {
    return !closed_ && (comparison_.is_searching() || withheld_ > 0);
  }
  // The last round has told the hosts so.
  [[nodiscard]] bool is_retired() const { return retiring_; }

 private:
  void hear(judge::Policy policy, Findings& findings);
  void consider(std::optional<judge::Notice> notice, const judge::Policy& policy, Findings& findings);
  [[nodiscard]] bool is_worth_a_look(const judge::Policy& policy, Time now) const;

  WorldKey world_;
  Shape shape_;
  std::vector<WorldReport> reports_;  // by host
  Comparison comparison_;

  Time began_{};  // the round
  bool testifying_ = false;
  bool retiring_ = false;
  bool hearing_due_ = false;
  bool closed_ = false;  // it has had its verdict
  bool deserted_ = false;
  int withheld_ = 0;
  Time heard_at_{};
  std::uint64_t incidents_ = 0;
  std::optional<Time> waiting_since_;
  Time active_at_{};

  std::vector<GroupKey> to_unfollow_;
  std::optional<judge::Ledger::Expiry> expiry_;  // only the first hearing can tell who missed the call
  std::set<std::pair<journal::Op, std::uint32_t>> warned_lines_;
  Time noticed_wait_{};
  Time next_notice_{};
};

}  // namespace instep::cluster
