// Ranks that raised, died or left.

#include "instep/judge/hints.hpp"

namespace instep::judge {
namespace {

struct Fault {
  Rank rank;
  Kind kind;
  Time at;
  std::string what;
};

// It has ended with an error, or left while another rank needs it.
bool gave_up(const Scene& scene, Rank rank) {
  return (scene.ended(rank) && scene.facts(rank)->ending->status.value_or(0) != 0) ||
         std::ranges::any_of(scene.needs, [&](const Need& need) {
           return (need.asleep || need.failed) && !need.any_one_will_do() &&
                  std::ranges::count(need.missing, rank) != 0 && scene.departure(*need.group, rank);
         });
}

// Stock PyTorch lets a program end with a receive that nobody answers, or with work that it never waited for.
bool may_be_abandoned(const Scene& scene, const Need& need) {
  const RankFacts* facts = scene.facts(need.rank);
  if (need.entry == nullptr || need.draining || facts == nullptr) {
    return true;
  }
  const journal::Record& record = need.entry->record;
  // A device's wait is out of sight, but nothing behind an unmet send on its stream will ever run.
  const bool awaited = need.asleep || need.failed || (record.call.op == journal::Op::send && record.blocking);
  const bool beside_main = need.thread != facts->pid;
  // A heartbeat's thread learns from its error that the job is ending.
  const bool heartbeat = beside_main && need.failed && record.origin == journal::Origin::user;
  const bool listener = heartbeat || (record.call.point_to_point() && (beside_main || !awaited));
  const bool fatal = scene.echoed(need.rank) || (need.failed && gave_up(scene, need.rank));
  return !fatal && (listener || (scene.ended(need.rank) && !need.failed && !facts->exiting));
}

// The ranks that have left, if the need can never be met without them.
std::vector<Rank> stranded_by(const Scene& scene, const Need& need) {
  std::vector<Rank> gone;
  std::ranges::copy_if(need.missing, std::back_inserter(gone),
                       [&](Rank rank) { return scene.departure(*need.group, rank).has_value(); });
  return need.any_one_will_do() && gone.size() < need.missing.size() ? std::vector<Rank>{} : gone;
}

bool outlived_by_a_waiter(const Scene& scene, Rank rank) {
  return std::ranges::any_of(scene.needs, [&](const Need& need) {
    if (need.rank == rank || (scene.ended(need.rank) && !scene.reacts(need.rank))) {
      return false;
    }
    if (!need.missing.empty()) {
      return std::ranges::count(need.missing, rank) != 0 && !may_be_abandoned(scene, need) &&
             !stranded_by(scene, need).empty();
    }
    // All have made the call, and the rank may have gone in the middle of it.
    return need.group->places.contains(rank) && !need.group->closed.contains(rank) &&
           need.since <= scene.departure(*need.group, rank);
  });
}

std::optional<Fault> fault_of(const Scene& scene, Rank rank) {
  const RankFacts* facts = scene.facts(rank);
  if (facts == nullptr || !(facts->raised || facts->ending) || scene.echoed(rank)) {
    return std::nullopt;
  }
  // What becomes of a process after it has left in good order is no business of this world.
  const Closing* closing = closing_of(scene.ledger.default_group(), rank);
  if (closing != nullptr && !closing->record.unwinding && !outlived_by_a_waiter(scene, rank)) {
    return std::nullopt;
  }
  if (const auto& raised = facts->raised) {
    const std::string message = raised->message.substr(0, raised->message.find('\n'));
    return Fault{rank, Kind::exception, facts->raised_at,
                 "raised " + raised->type + (message.empty() ? "" : ": " + printable(message, 240))};
  }
  const Ending& ending = *facts->ending;
  const std::string what = describe(ending, facts->exiting.has_value());
  if (ending.status || (!ending.signal && facts->exiting)) {
    // A worker that another program started may mean anything by its status.
    const bool failed = ending.status.value_or(0) != 0 && facts->launched;
    return failed ? std::optional(Fault{rank, Kind::exception, ending.at, what}) : std::nullopt;
  }
  // That is no fault unless it strands somebody.
  if (dismissed(*facts) && !outlived_by_a_waiter(scene, rank)) {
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
  const std::string size = " It last held " + std::to_string(facts.resident_bytes >> kMiBShift) + " MiB.";
  return "The kernel killed it because memory ran out." + (facts.resident_bytes == 0 ? "" : size);
}

struct Stranding {
  const Need* need;
  std::vector<Rank> gone;
  bool guesswork;  // any one of several ranks could have met the need
  Time since;
};

std::optional<Stranding> stranding_of(const Scene& scene, const Need& need, Among among) {
  std::vector<Rank> gone = stranded_by(scene, need);
  const auto excused = std::erase_if(
      gone, [&](Rank rank) { return among == Among::causes ? scene.reacts(rank) : scene.echoed(rank); });
  if (gone.empty() || (need.any_one_will_do() && excused != 0)) {
    return std::nullopt;
  }
  std::ranges::sort(gone);
  std::vector<Time> times;
  for (const Rank rank : gone) {
    times.push_back(*scene.departure(*need.group, rank));
  }
  const Time at = need.any_one_will_do() ? std::ranges::max(times) : std::ranges::min(times);
  return Stranding{&need, gone, need.any_one_will_do() && gone.size() > 1, std::max(need.since, at)};
}

Finding finding_for(const Scene& scene, const Stranding& stranding) {
  const Need& need = *stranding.need;
  const std::vector<Rank>& gone = stranding.gone;
  std::set<Rank> waiting;
  std::map<RankList::Identity, bool> has_it;
  for (const Need& other : scene.needs) {
    const auto [known, is_new] = has_it.try_emplace(other.missing.identity());
    known->second |= is_new && std::ranges::count(other.missing, gone[0]) != 0;
    if (known->second) {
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
                  .culprits = stranding.guesswork ? std::vector<Rank>{} : gone,
                  .summary = name_ranks(gone) + " left while " +
                             agree({waiting.begin(), waiting.end()}, "still needs ", "still need ") +
                             (gone.size() == 1 ? "it (" : "them (") + scene.name(*need.group) + call + ")",
                  .hint = hint_for_departure(scene, need, gone),
                  .ranks = scene.lines(lines)},
                 stranding.since + kGrace};
}

}  // namespace

std::optional<Finding> find_failure(const Scene& scene, Among among) {
  std::vector<Fault> faults;
  for (Rank rank = 0; rank < scene.ledger.size(); ++rank) {
    if (auto fault = among == Among::causes && scene.reacts(rank) ? std::nullopt : fault_of(scene, rank)) {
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
    if (fault.what == first.what ||
        (among == Among::causes && fault.kind == Kind::exception && first.kind == Kind::exception)) {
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

std::optional<Finding> find_departure(const Scene& scene, Among among) {
  std::optional<Stranding> best;
  std::map<RankList::Identity, Time> oldest;  // a younger wait for the same ranks would add nothing
  for (const Need& need : scene.needs) {
    if (need.missing.empty() || may_be_abandoned(scene, need) ||
        (among == Among::causes && need.entry->after_failure) ||
        !is_oldest(oldest, need.missing.identity(), need)) {
      continue;
    }
    auto found = stranding_of(scene, need, among);
    if (found &&
        (!best || std::tie(found->guesswork, found->since) < std::tie(best->guesswork, best->since))) {
      best = std::move(found);
    }
  }
  return best ? std::optional(finding_for(scene, *best)) : std::nullopt;
}

// A collective has raised, and no other rule explains why.
std::optional<Finding> find_cause_of_echo(const Scene& scene) {
  std::optional<Rank> first;
  std::vector<Rank> gone;
  for (Rank rank = 0; rank < scene.ledger.size(); ++rank) {
    if (!scene.echoed(rank)) {
      // A rank that leaves in good order finishes its calls first.
      const Closing* closing = closing_of(scene.ledger.default_group(), rank);
      if (!scene.reacts(rank) && (closing != nullptr ? closing->record.unwinding : scene.ended(rank))) {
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
  const auto failed = std::ranges::find(scene.needs_of(*first), true, &Need::failed);
  const Need* need = failed == scene.needs_of(*first).end() ? scene.first_need(*first) : *failed;
  if (const auto missing =
          expiry ? expiry->missing : (need != nullptr ? need->missing.all() : std::vector<Rank>{});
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
