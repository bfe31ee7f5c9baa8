// Where this host stands in one generation of a job on several hosts.
#pragma once

#include "instep/cluster/messages.hpp"
#include "instep/supervisor/settings.hpp"

namespace instep::supervisor {

struct Placement {
  cluster::Plan plan;
  int ranks_per_host = 1;
  int store_port = 0;

  [[nodiscard]] int size() const { return static_cast<int>(plan.hosts.size()) * ranks_per_host; }
  [[nodiscard]] cluster::Span here() const { return {plan.place * ranks_per_host, ranks_per_host}; }
  [[nodiscard]] const std::string& own_name() const { return plan.hosts[plan.place]; }
  // For a verdict that numbers its ranks as the job does.
  void name_hosts(judge::Verdict& verdict) const;
  // Gives the command of a local rank its variables and its prefix.
  void apply(Command& command, judge::Rank local_rank) const;
};

}  // namespace instep::supervisor
