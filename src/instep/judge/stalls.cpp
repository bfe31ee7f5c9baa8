// Waits that prove nothing: first a notice, and a verdict only when the stall timeout has passed.

#include "instep/judge/job.hpp"

namespace instep::judge {
namespace {

// A rank that makes progress is waited for this many times as long.
constexpr int kPatienceWithProgress = 10;

bool stopped(const Scene& scene, Rank rank) {
  return scene.facts(rank) != nullptr && scene.facts(rank)->stopped;
}

// The wait of a second thread is no excuse for a main thread that is free to run.
bool holds_up_its_rank(const Scene& scene, const Need& need) {
  const pid_t pid = scene.facts(need.rank)->pid;
  const ThreadFacts* main = scene.thread(need.rank, pid);
  const bool listener = need.entry != nullptr && need.entry->record.call.op == journal::Op::recv;
  return scene.stands(need) &&
         (need.thread == pid || !need.asleep || (main == nullptr ? !listener : main->blocked));
}

std::vector<Rank> awaited_by(const Scene& scene, const Need& need) {
  std::vector<Rank> awaited;
  if (need.missing.empty()) {
    // All have made the call. A member that is stopped does not move its data, and a member's device may
    // still be in an earlier call.
    const auto holds_up = [&](const Need* other) { return holds_up_its_rank(scene, *other); };
    std::ranges::copy_if(need.group->members, std::back_inserter(awaited), [&](Rank rank) {
      return stopped(scene, rank) || (need.on_device && std::ranges::any_of(scene.needs_of(rank), holds_up));
    });
    // A message that is still open may have lost a recv from any rank to another.
    if (need.entry != nullptr && need.entry->source != journal::kAnyRank) {
      awaited = need.group->peers_of(*need.entry);
    }
  } else if (need.any_one_will_do()) {
    std::ranges::copy_if(need.missing, std::back_inserter(awaited),
                         [&](Rank rank) { return !scene.departure(*need.group, rank); });
  }
  return awaited.empty() ? need.missing.all() : awaited;
}

// Equal for waits in collectives that await the same ranks.
using Likeness = std::tuple<RankList::Identity, const Group*, bool, const Entry*>;
Likeness likeness_of(const Need& need) {
  return {need.missing.identity(), need.group, need.on_device, need.is_message() ? need.entry : nullptr};
}

struct Chain {
  std::vector<Rank> awaited;   // directly or through others
  std::vector<Rank> blockers;  // those of them that await nobody
};

Chain chain_of(const Scene& scene, const Need& need) {
  std::vector<Rank> queue = awaited_by(scene, need);
  std::vector<bool> seen(scene.ledger.size());
  std::set<Likeness> followed;
  Chain chain;
  while (!queue.empty()) {
    const Rank rank = queue.back();
    queue.pop_back();
    if (seen[rank]) {
      continue;
    }
    seen[rank] = true;
    chain.awaited.push_back(rank);
    bool waits = rank == need.rank && !stopped(scene, rank);
    for (const Need* own : scene.needs_of(rank)) {
      if (!stopped(scene, rank) && holds_up_its_rank(scene, *own)) {
        if (followed.insert(likeness_of(*own)).second) {
          std::ranges::copy(awaited_by(scene, *own), std::back_inserter(queue));
        }
        waits = true;
      }
    }
    if (!waits) {
      chain.blockers.push_back(rank);
    }
  }
  std::ranges::sort(chain.blockers);
  return chain;
}

bool makes(const Need& need, journal::Op op) {
  return need.entry != nullptr && need.entry->record.call.op == op;
}

std::string describe_worker(const Scene& scene, Rank rank, pid_t pid, std::int64_t sample) {
  const auto& children = scene.facts(rank)->children;
  const auto child = std::ranges::find(children, pid, &ThreadFacts::id);
  const RankLine at = scene.line_in(rank, "", child == children.end() ? nullptr : &*child);
  return "The loader worker of " + name_ranks({rank}) + " (pid " + std::to_string(pid) + ") is " +
         (scene.working(rank) ? "busy" : "stuck") +
         (sample < 0 ? "" : " on sample " + std::to_string(sample)) +
         (at.file.empty() ? "" : " at " + at.file + ":" + std::to_string(at.line)) + ".";
}

std::string hint_about_loader(const Scene& scene, Rank rank) {
  const RankFacts* facts = scene.facts(rank);
  if (facts != nullptr && facts->data_wait.worker != 0 && !facts->stopped && !facts->ending) {
    return describe_worker(scene, rank, facts->data_wait.worker, facts->data_wait.sample);
  }
  // torch's loader writes nothing in the journal, so it is known by its frames.
  const ThreadFacts* main = facts == nullptr ? nullptr : scene.thread(rank, facts->pid);
  if (main == nullptr || !has_frame(*main, "utils/data/dataloader.py", "_try_get_data")) {
    return "";
  }
  for (const ThreadFacts& child : facts->children) {
    if (has_frame(child, "utils/data/_utils/fetch.py")) {
      return describe_worker(scene, rank, child.id, -1);
    }
  }
  return "";
}

// How long the wait may last without progress. Null where the stall timeout does not apply.
std::optional<Duration> limit_for(const Need& need, const Policy& policy) {
  if (policy.stall_timeout) {
    return *policy.stall_timeout == Duration{} ? std::nullopt : policy.stall_timeout;
  }
  // The rank itself keeps a timeout that the user set, and the program may catch it.
  return need.timeout ? std::nullopt : need.group->timeout;
}

bool overdue(const Scene& scene, const Need& need, Duration limit, Rank rank) {
  const RankFacts* facts = scene.facts(rank);
  const Time since = facts == nullptr ? need.since : std::max(need.since, facts->last_debugged);
  const Time progress = facts == nullptr ? since : std::max(since, facts->last_progress);
  return scene.now - progress >= limit || (scene.now - since) / kPatienceWithProgress >= limit;
}

// Whether none of the ranks that could end the wait makes progress. Spinning on an unfinished call is none.
bool all_overdue(const Scene& scene, const Need& need, Duration limit, const Chain& chain) {
  const auto spun = [&](const Need* own) {
    return (own->on_device || !own->asleep) && scene.stands(*own) && scene.now - own->since >= limit;
  };
  const auto late = [&](Rank rank) {
    return overdue(scene, need, limit, rank) || std::ranges::any_of(scene.needs_of(rank), spun);
  };
  return scene.now - need.since >= limit && std::ranges::all_of(chain.awaited, late) &&
         std::ranges::all_of(need.group->members, late);
}

Verdict describe_wait(const Scene& scene, const Need& need, const std::vector<Rank>& blockers, bool final) {
  const bool absent = makes(need, journal::Op::init_process_group) ||
                      (!blockers.empty() && !scene.ledger.rank(blockers[0]).joined);
  const std::string waited = describe(scene.now - need.since);
  Verdict verdict{
      .kind = absent ? Kind::absent : Kind::stalled, .culprits = blockers, .ranks = scene.lines()};
  if (blockers.empty()) {
    const std::vector<Rank>& unseen = scene.unjoined(*need.group);
    const bool all_made = need.group->followed && unseen.empty() &&
                          (need.entry == nullptr || (need.on_device && need.missing.empty()));
    verdict.summary =
        (all_made ? "a call that all ranks have made" : "a call of " + name_ranks({need.rank})) +
        " has not finished in " + waited + " (" + scene.name(*need.group) + ")";
    verdict.hint = unseen.empty() ? "" : "instep cannot see " + name_ranks(unseen) + " on this host.";
    return verdict;
  }
  if (absent) {
    verdict.summary = agree(blockers, "has", "have") + " not joined the group after " + waited;
  } else if (final) {
    verdict.summary = agree(blockers, "has", "have") + " stalled, and kept " + name_ranks({need.rank}) +
                      " waiting for " + waited;
  } else {
    verdict.summary = name_ranks({need.rank}) + " has waited " + waited + " for " + name_ranks(blockers);
  }
  verdict.hint = hint_about_loader(scene, blockers[0]);
  return verdict;
}

}  // namespace

bool in_debugger(const RankFacts& facts) {
  return std::ranges::any_of(facts.threads, [](const ThreadFacts& thread) {
    return has_frame(thread, "/pdb.py") || has_frame(thread, "/bdb.py") ||
           has_frame(thread, "/pydevd.py", "do_wait_suspend");
  });
}

std::optional<Notice> notice_idleness(const Ledger& ledger, std::span<const RankFacts* const> ranks,
                                      const Policy& policy, Time now) {
  const Scene scene(ledger, ranks, now);
  std::vector<Rank> idle;
  Time since{};
  for (Rank rank = 0; rank < ledger.size(); ++rank) {
    const RankFacts* facts = scene.facts(rank);
    if (facts == nullptr || (!facts->ending && !facts->measured)) {
      return std::nullopt;
    }
    since = std::max({since, facts->last_progress, facts->last_debugged});
    if (!facts->ending) {
      idle.push_back(rank);
    }
  }
  if (idle.empty() || now - since < policy.stall_notice) {
    return std::nullopt;
  }
  return Notice{{.kind = Kind::stalled,
                 .summary = agree(idle, "has", "have") + " been idle for " + describe(now - since) +
                            ", outside any collective",
                 .hint = hint_about_loader(scene, idle[0]),
                 .ranks = scene.lines()},
                since};
}

void find_stall(const Scene& scene, const Policy& policy, const std::optional<Cycle>& cycle,
                Opinion& opinion) {
  const bool debugging = std::ranges::any_of(
      scene.ranks, [](const RankFacts* facts) { return facts != nullptr && in_debugger(*facts); });
  // A younger wait that is alike in all else would lead to nothing more.
  std::map<std::tuple<Likeness, bool, bool, bool, bool, bool>, Time> oldest;
  for (const Need& need : scene.needs) {
    const Duration waited = scene.now - need.since;
    const std::optional<Duration> limit = debugging ? std::nullopt : limit_for(need, policy);
    const bool suspicious = cycle && cycle->suspicious && scene.now >= cycle->finding.ripe_at;
    const Duration soonest = std::min({policy.stall_notice, limit.value_or(Duration::max()),
                                       policy.step_timeout.value_or(Duration::max())});
    if (!scene.stands(need) || (waited < soonest && !suspicious) ||
        !is_oldest(
            oldest,
            {likeness_of(need), need.asleep, need.timeout.has_value(), need.entry == nullptr,
             need.entry != nullptr && need.entry->record.in_step, need.thread == scene.facts(need.rank)->pid},
            need)) {
      continue;
    }
    // With members out of sight, only the waits whose own timers instep has lifted are judged.
    const bool joining = makes(need, journal::Op::init_process_group);
    if (!joining && !need.on_device && !makes(need, journal::Op::new_group) &&
        !scene.unjoined(*need.group).empty()) {
      continue;
    }
    Chain chain = chain_of(scene, need);
    std::vector<Rank>& blockers = chain.blockers;
    std::erase_if(blockers, [&](Rank rank) { return !joining && scene.facts(rank) == nullptr; });
    const bool circular = blockers.empty() && !need.missing.empty() && cycle;
    const auto late = [&](Rank rank) {
      return overdue(scene, need, *limit, rank) || stalls_step(scene, need, policy, rank);
    };
    std::vector<Rank> culprits;
    bool final = false;
    if (limit) {
      std::ranges::copy_if(blockers, std::back_inserter(culprits), late);
      final = need.any_one_will_do() || blockers.empty() ? all_overdue(scene, need, *limit, chain)
                                                         : !culprits.empty();
    }
    if (final) {
      opinion.verdict = circular ? cycle->finding.verdict : describe_wait(scene, need, culprits, true);
      return;
    }
    // A thread may listen for as long as the job runs.
    const bool listener =
        !suspicious && need.thread != scene.facts(need.rank)->pid &&
        (circular || (need.entry != nullptr && need.entry->record.call.op == journal::Op::recv &&
                      !holds_up_its_rank(scene, need)));
    if (!listener && (waited >= policy.stall_notice || (circular && suspicious)) &&
        (!opinion.notice || need.since < opinion.notice->since)) {
      opinion.notice = {circular ? cycle->finding.verdict : describe_wait(scene, need, blockers, false),
                        need.since};
    }
  }
}

}  // namespace instep::judge
