// Ranks that raised, died or left.

#include <csignal>

#include "instep/judge/hints.hpp"

namespace instep::judge {
namespace {

// A rank that destroys its group in a `finally` block gets this long to show its exception.
constexpr std::chrono::milliseconds kUnwindingGrace{2000};

struct Fault {
  Rank rank;
  Kind kind;
  Time at;
  std::string what;
};

const Closing* closing_of(const Group& group, Rank rank) {
  const auto found = group.closed.find(rank);
  return found == group.closed.end() ? nullptr : &found->second;
}

// When the rank became unable to make a call in the group, if it has.
std::optional<Time> departure_of(const Scene& scene, const Group& group, Rank rank) {
  const Closing* closing = closing_of(group, rank);
  closing = closing != nullptr ? closing : closing_of(scene.ledger.default_group(), rank);
  if (closing != nullptr) {
    return closing->at +
           (closing->record.unwinding && !scene.ended(rank) ? kUnwindingGrace - kGrace : Duration{});
  }
  return scene.ended(rank) ? std::optional(scene.facts(rank)->ending->at) : std::nullopt;
}

bool outlived_by_a_waiter(const Scene& scene, Rank rank) {
  return std::ranges::any_of(scene.needs, [&](const Need& need) {
    return need.rank != rank && (!scene.ended(need.rank) || scene.echoed(need.rank)) &&
           (need.missing.empty() || std::ranges::find(need.missing, rank) != need.missing.end());
  });
}

std::optional<Fault> fault_of(const Scene& scene, Rank rank) {
  const RankFacts* facts = scene.facts(rank);
  // What becomes of a process after it has left in good order is no business of this world.
  const Closing* closing = closing_of(scene.ledger.default_group(), rank);
  const bool left_in_order =
      closing != nullptr && !closing->record.unwinding && !outlived_by_a_waiter(scene, rank);
  if (facts == nullptr || left_in_order || scene.echoed(rank)) {
    return std::nullopt;
  }
  if (const auto& raised = facts->raised) {
    const std::string message = raised->message.substr(0, raised->message.find('\n'));
    return Fault{rank, Kind::exception, facts->raised_at,
                 "raised " + raised->type + (message.empty() ? "" : ": " + printable(message, 240))};
  }
  if (!facts->ending) {
    return std::nullopt;
  }
  const Ending& ending = *facts->ending;
  const std::string what = describe(ending, facts->exiting.has_value());
  if (ending.status || (!ending.signal && facts->exiting)) {
    // A worker that another program started may mean anything by its status.
    const bool failed = ending.status.value_or(0) != 0 && facts->launched;
    return failed ? std::optional(Fault{rank, Kind::exception, ending.at, what}) : std::nullopt;
  }
  // Parents end their workers with these, and that is no fault unless it strands somebody.
  const int signal = ending.signal.value_or(SIGTERM);
  if ((signal == SIGTERM || signal == SIGINT || signal == SIGHUP) && !facts->launched &&
      !outlived_by_a_waiter(scene, rank)) {
    return std::nullopt;
  }
  return Fault{rank, Kind::killed, ending.at, ending.signal ? "was " + what : "was killed"};
}

std::string hint_for(const RankFacts& facts) {
  if (facts.raised) {
    return facts.raised->hint;
  }
  if (!facts.ending || !facts.ending->out_of_memory) {
    return "";
  }
  constexpr unsigned kMiBShift = 20;
  return "The kernel killed it because memory ran out. It last held " +
         std::to_string(facts.resident_bytes >> kMiBShift) + " MiB.";
}

// The ranks without which the need can never be met, and since when.
std::optional<Finding> stranded(const Scene& scene, const Need& need) {
  std::vector<Rank> gone;
  Time since = need.since;
  for (const Rank rank : need.missing) {
    if (const auto at = departure_of(scene, *need.group, rank)) {
      gone.push_back(rank);
      since = gone.size() == 1 || need.any_one_will_do() ? std::max(since, *at) : since;
    }
  }
  if (gone.empty() || (need.any_one_will_do() && gone.size() < need.missing.size())) {
    return std::nullopt;
  }
  std::ranges::sort(gone);
  std::set<Rank> waiting;
  for (const Need& other : scene.needs) {
    if (std::ranges::find(other.missing, gone[0]) != other.missing.end()) {
      waiting.insert(other.rank);
    }
  }
  std::vector<RankLine> lines;
  for (const Rank rank : gone) {
    if (const Closing* closing = closing_of(*need.group, rank);
        closing != nullptr && !closing->record.at_exit) {
      lines.push_back(scene.line_at(rank, "destroyed the group", closing->record.site));
    }
  }
  const std::string call = need.entry->record.lane == journal::Lane::setup || need.entry->number == 0
                               ? ""
                               : ", call " + std::to_string(need.entry->number);
  return Finding{{.kind = Kind::left,
                  .culprits = gone,
                  .summary = name_ranks(gone) + " left while " +
                             agree({waiting.begin(), waiting.end()}, "still needs ", "still need ") +
                             (gone.size() == 1 ? "it (" : "them (") + scene.name(*need.group) + call + ")",
                  .hint = hint_for_departure(scene, need, gone),
                  .ranks = scene.lines(lines)},
                 since + kGrace};
}

// Stock PyTorch lets a program end with a receive that nobody answers, or with work that it never waited for.
bool may_be_abandoned(const Scene& scene, const Need& need) {
  const RankFacts* facts = scene.facts(need.rank);
  if (need.entry == nullptr || need.draining || facts == nullptr) {
    return true;
  }
  const bool listener = need.entry->record.call.point_to_point() &&
                        (need.thread != facts->pid || !(need.asleep || need.failed));
  return !scene.echoed(need.rank) &&
         (listener || (scene.ended(need.rank) && !need.failed && !facts->exiting));
}

}  // namespace

std::optional<Finding> find_failure(const Scene& scene) {
  std::vector<Fault> faults;
  for (Rank rank = 0; rank < scene.ledger.size(); ++rank) {
    if (auto fault = fault_of(scene, rank)) {
      faults.push_back(std::move(*fault));
    }
  }
  if (faults.empty()) {
    return std::nullopt;
  }
  const Fault first = std::ranges::min(faults, {}, &Fault::at);
  Verdict verdict{.kind = first.kind, .hint = hint_for(*scene.facts(first.rank))};
  std::vector<Rank> alike;
  std::vector<RankLine> lines;
  for (const Fault& fault : faults) {
    if (fault.kind == first.kind && (fault.kind == Kind::exception || fault.what == first.what)) {
      verdict.culprits.push_back(fault.rank);
      if (!scene.facts(fault.rank)->raised) {
        lines.push_back(scene.line_of_ending(fault.rank, *scene.facts(fault.rank)));
      }
    }
    if (fault.what == first.what) {
      alike.push_back(fault.rank);
    }
  }
  const bool plural = alike.size() > 1 && first.what.starts_with("was ");
  verdict.summary = name_ranks(alike) + " " + (plural ? "were" + first.what.substr(3) : first.what);
  verdict.ranks = scene.lines(lines);
  return Finding{verdict, first.at + kGrace};
}

std::optional<Finding> find_departure(const Scene& scene) {
  // A rank that failed because another left has left too, but it is not the cause.
  const auto rank_of = [&](const Finding& finding) {
    const bool echo =
        std::ranges::all_of(finding.verdict.culprits, [&](Rank rank) { return scene.echoed(rank); });
    return std::pair(echo, finding.ripe_at);
  };
  std::optional<Finding> best;
  for (const Need& need : scene.needs) {
    auto finding = may_be_abandoned(scene, need) ? std::nullopt : stranded(scene, need);
    if (finding && (!best || rank_of(*finding) < rank_of(*best))) {
      best = std::move(finding);
    }
  }
  if (!best || rank_of(*best).first) {
    return std::nullopt;
  }
  std::erase_if(best->verdict.culprits, [&](Rank rank) { return scene.echoed(rank); });
  return best;
}

// A collective has raised, and no other rule explains why.
std::optional<Finding> find_cause_of_echo(const Scene& scene) {
  std::optional<Rank> first;
  std::vector<Rank> gone;
  for (Rank rank = 0; rank < scene.ledger.size(); ++rank) {
    if (!scene.echoed(rank)) {
      if (departure_of(scene, scene.ledger.default_group(), rank)) {
        gone.push_back(rank);
      }
    } else if (!first || scene.facts(rank)->raised_at < scene.facts(*first)->raised_at) {
      first = rank;
    }
  }
  if (!first) {
    return std::nullopt;
  }
  const RankFacts& facts = *scene.facts(*first);
  Finding finding{{.ranks = scene.lines()}, facts.raised_at + kGrace};
  Verdict& verdict = finding.verdict;
  const auto& expiry = scene.ledger.expiry();
  const Need* need = scene.first_need(*first);
  if (const auto missing = expiry ? expiry->missing : (need != nullptr ? need->missing : std::vector<Rank>{});
      !missing.empty()) {
    const Entry& entry = expiry ? expiry->entry : *need->entry;
    verdict.kind = entry.record.call.op == journal::Op::init_process_group ? Kind::absent : Kind::stalled;
    verdict.culprits = missing;
    std::ranges::sort(verdict.culprits);
    verdict.summary = name_ranks(verdict.culprits) + " did not come before the timeout of " +
                      name_ranks({entry.rank}) + " passed";
    verdict.ranks = scene.lines({scene.line_of(entry, expiry ? expiry->members : need->group->members)});
  } else if (!gone.empty()) {
    verdict.kind = Kind::left;
    verdict.culprits = gone;
    verdict.summary = name_ranks(gone) + " left before a call of " + name_ranks({*first}) + " had finished";
  } else {
    verdict.kind = Kind::exception;
    verdict.culprits = {*first};
    verdict.summary =
        name_ranks({*first}) + " raised " + facts.raised->type + ": " + printable(facts.raised->message, 240);
    // The rank that caused it may be slow to die.
    finding.ripe_at = facts.raised_at + kUnwindingGrace;
  }
  return finding;
}

}  // namespace instep::judge
