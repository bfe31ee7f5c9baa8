// From one world's calls and its processes' facts to a verdict. It does no I/O, and reads no clock.
#pragma once

#include <span>

#include "instep/judge/ledger.hpp"
#include "instep/judge/verdict.hpp"

namespace instep::judge {

// Evidence must be this old. Late ranks can then arrive, so that the minority can be named; a first cause
// can overtake its echo; and journals that were read one after another show one moment.
inline constexpr std::chrono::milliseconds kGrace{300};

struct Policy {
  Duration stall_notice = std::chrono::seconds(30);
  std::optional<Duration> stall_timeout;  // by default the group's timeout; zero is never
  // Where that is unset, for a Job's step. It is shorter, since a restart loses nothing.
  std::optional<Duration> step_timeout;
};

// For a wait that proves nothing. `about.kind` is the verdict that it will become if nothing changes.
struct Notice {
  Verdict about;
  Time since;  // when the wait began, which tells one notice from the next
};

struct Opinion {
  std::optional<Verdict> verdict;
  std::optional<Notice> notice;
  bool pending = false;  // there is evidence for a verdict, but it is not old enough
  // When the youngest wait of some length began. Facts sampled since then are worth having.
  std::optional<Time> waiting_since;
};

// `ranks` has an entry for each rank of the ledger; it is null where no process is known.
Opinion examine(const Ledger& ledger, std::span<const RankFacts* const> ranks, const Policy& policy,
                Time now);

// For a world in which nobody waits for a call, and no rank that is left makes progress. Never a verdict,
// since a job may rest on purpose.
std::optional<Notice> notice_idleness(const Ledger& ledger, std::span<const RankFacts* const> ranks,
                                      const Policy& policy, Time now);

// How often to look at ranks that make no calls.
inline Duration idleness_interval(const Policy& policy) {
  return std::clamp<Duration>(policy.stall_notice / 4, std::chrono::milliseconds(200),
                              std::chrono::seconds(2));
}

// Each repeat of a notice comes when the wait has grown threefold.
inline Time next_notice(const Notice& notice, const Policy& policy, Time now) {
  return now + std::max<Duration>(2 * (now - notice.since), policy.stall_notice);
}

// For a world that only this host can reach. `spare` processes have not joined it, and still could.
std::string hint_for_absence(int size, int joined, int spare);

// By its last sample.
bool in_debugger(const RankFacts& facts);

Verdict describe_warning(const Ledger& ledger, std::span<const RankFacts* const> ranks,
                         const Ledger::Warning& warning);

}  // namespace instep::judge
