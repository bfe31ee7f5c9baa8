// A rank whose main function has returned, and which has not ended yet.
#pragma once

#include <map>

#include "instep/judge/judge.hpp"

namespace instep::supervisor {

class Lingering {
 public:
  enum class Advice { wait, notice, stop };

  explicit Lingering(os::Time returned) : returned_(returned), looked_at_(returned) {}

  // Whether it is time to sample the process again, and then to call `advise`.
  bool look_is_due(os::Time now);
  // For a process that may be held by anything.
  Advice advise(const judge::RankFacts& facts, os::Duration notice, os::Duration timeout, os::Time now);
  [[nodiscard]] judge::Verdict describe_stall(judge::Rank rank, const judge::RankFacts& facts,
                                              os::Time now) const;

  // Makes a main thread that waits with no timeout name what it waits for.
  static void ask_for_holders(const judge::RankFacts& facts);
  // Something to tell if all the holders are blocked for good, so that the process may leave them.
  std::optional<judge::Verdict> consider(judge::Rank rank, const judge::RankFacts& facts,
                                         const journal::Held& held, os::Time now);

 private:
  [[nodiscard]] os::Duration idle_time(const judge::RankFacts& facts, os::Time now) const;

  os::Time returned_;
  os::Time looked_at_;
  bool noticed_ = false;
  std::map<pid_t, std::uint64_t> wakings_;  // of each thread that holds it
  os::Time last_waking_;
};

}  // namespace instep::supervisor
