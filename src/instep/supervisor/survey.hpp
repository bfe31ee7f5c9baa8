// What a host's ranks are doing, and what they have done since the last survey.
#pragma once

#include "instep/judge/pace.hpp"

namespace instep::supervisor {

struct RankSurvey {
  judge::Rank rank = 0;
  pid_t pid = 0;
  std::string state;  // starting, computing, peers, data, stopped, raised, exiting or ended
  std::string what;   // the call that it waits in, its exception, or how it ended
  judge::Lap::Line line;
  os::Duration waited{};            // in the present wait
  std::vector<judge::Rank> awaits;  // known only for a long wait, in a job on one host
  std::string counts;               // what stands for a step; empty before the first
  std::uint64_t step = 0;
  std::optional<os::Duration> idle;  // since the last step
  std::uint64_t memory = 0;
  bool on_device = false;  // it has made calls whose short waits are out of sight

  std::uint64_t steps = 0;
  std::uint64_t timed_steps = 0;  // it is unknown when the first one began
  os::Duration stepping{};        // that those took
  os::Duration length{};
  os::Duration peers{};
  os::Duration data{};
};

struct Survey {
  std::string host;  // these three are empty or 0 in a job on one host
  std::string job;
  std::uint32_t generation = 0;
  int world_size = 0;
  std::vector<RankSurvey> ranks;
};

}  // namespace instep::supervisor
