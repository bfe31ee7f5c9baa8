// The rounds in which the coordinator asks all hosts of a generation about their worlds.
#pragma once

#include "instep/cluster/case.hpp"

namespace instep::cluster {

class Inquiry {
 public:
  Inquiry(Generation generation, Shape shape, judge::Policy policy);

  // Never while a round is under way.
  [[nodiscard]] Time next_round() const;
  // Returns each host's probe.
  std::vector<Probe> begin_round(Time now);
  // Since when the host has owed its report, if it does.
  [[nodiscard]] Time asked_at(int host) const { return awaited_[host] ? began_ : os::kNever; }
  // Returns whether that was the round's last.
  bool add(int host, Report report);
  // Stands in for a host that has gone since all of its ranks exited with status 0.
  [[nodiscard]] Report report_of_finished_host(Time now) const;
  // The launch is not judged while a verdict on a world stands.
  Findings end_round(bool convicted);

  // All ranks have ended, so everything gets a last hearing.
  void close();
  [[nodiscard]] bool is_finished() const { return finished_; }

 private:
  [[nodiscard]] bool any(bool (Case::*test)() const) const;

  Generation generation_;
  Shape shape_;
  judge::Policy policy_;
  std::map<WorldKey, Case> cases_;
  WorldKey newest_ = kLaunch;
  std::vector<bool> awaited_;
  int unanswered_ = 0;
  Time began_{};
  bool closing_ = false;
  bool in_last_rounds_ = false;
  bool finished_ = false;
};

}  // namespace instep::cluster
