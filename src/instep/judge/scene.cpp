#include "instep/judge/scene.hpp"

#include <csignal>

#include "instep/judge/job.hpp"

namespace instep::judge {
namespace {

using journal::Origin;

std::optional<Duration> timeout_of(const journal::Record& record) {
  return record.timeout_ms == 0 ? std::nullopt
                                : std::optional<Duration>(std::chrono::milliseconds(record.timeout_ms));
}

Need need_for(const Group& group, const Entry& entry, RankList missing) {
  return {.rank = entry.rank,
          .group = &group,
          .entry = &entry,
          .missing = std::move(missing),
          .since = entry.seen,
          .site = entry.failed.value_or(entry.record.site),
          .thread = entry.record.thread,
          .timeout = timeout_of(entry.record),
          .failed = entry.failed.has_value()};
}

bool sleeps_in_backward(const RankFacts& rank, const ThreadFacts& thread) {
  return thread.blocked && !thread.stack.empty() && thread.stack[0].function == "_engine_run_backward" &&
         rank.measured && !rank.working;
}

// A call leaves the ledger once all have made it, but DDP waits on, unseen, for a member that was stopped
// before it had moved its data.
void add_waits_for_stopped_members(Scene& scene, const Group& group) {
  const auto is_stopped = [&](Rank rank) {
    return scene.facts(rank) != nullptr && scene.facts(rank)->stopped;
  };
  if (std::ranges::none_of(group.members, is_stopped)) {
    return;
  }
  std::set<Rank> waiting;
  std::ranges::transform(scene.needs, std::inserter(waiting, waiting.end()), &Need::rank);
  for (const Rank rank : group.members) {
    const RankFacts* facts = scene.facts(rank);
    if (facts == nullptr || facts->stopped || scene.ledger.rank(rank).backward_passes == 0 ||
        facts->last_progress == Time::min() || waiting.contains(rank)) {
      continue;
    }
    for (const ThreadFacts& thread : facts->threads) {
      if (sleeps_in_backward(*facts, thread)) {
        Need& need = scene.needs.emplace_back(Need{.rank = rank, .group = &group});
        need.since = facts->last_progress;
        need.thread = thread.id;
        need.asleep = true;
      }
    }
  }
}

}  // namespace

Scene::Scene(const Ledger& of, std::span<const RankFacts* const> known, Time at)
    : ledger(of), ranks(known), now(at), needs_by_rank_(of.size()) {
  const Calls calls = awaited_calls();
  for (Rank rank = 0; rank < ledger.size(); ++rank) {
    add_waits(rank, calls);
    first_ending_ = ended(rank) ? std::min(first_ending_, facts(rank)->ending->at) : first_ending_;
  }
  for (const auto& [id, group] : ledger.groups()) {
    add_unseen_waits(group);
    add_unfinished_calls(group);
    for (const auto& [rank, entry] : group.lost) {
      needs.push_back(need_for(group, entry, group.peers_of(entry)));
    }
  }
  for (const auto& [id, group] : ledger.groups()) {
    add_waits_for_stopped_members(*this, group);
  }
  excuse_ranks_that_drain(*this, needs);
  for (const Need& need : needs) {
    needs_by_rank_[need.rank].push_back(&need);
  }
}

Scene::Calls Scene::awaited_calls() const {
  Calls calls;
  for (const auto& [id, group] : ledger.groups()) {
    Group::each_entry(group, [&](const Entry& entry) {
      for (const auto& [thread, wait] : ledger.rank(entry.rank).waits) {
        if (wait.record.subject == entry.serial && wait.record.group == entry.record.group) {
          calls[{entry.rank, entry.serial}] = &entry;
        }
      }
    });
  }
  return calls;
}

void Scene::add_waits(Rank rank, const Calls& calls) {
  for (const auto& [id, wait] : ledger.rank(rank).waits) {
    const auto group = ledger.groups().find(wait.record.group);
    if (group == ledger.groups().end()) {
      continue;
    }
    const bool draining = wait.record.kind == journal::Record::Kind::drain_began;
    Need need{.rank = rank, .group = &group->second};
    const Entry* subject = nullptr;
    if (draining) {
      const Group::Lane& lane = group->second.lanes[static_cast<std::size_t>(journal::Lane::cpu)];
      const std::deque<Entry>& open = lane.open[group->second.places.at(rank)];
      subject = open.empty() ? nullptr : &open.back();
    } else if (const auto call = calls.find({rank, wait.record.subject});
               call != calls.end() && call->second->record.group == wait.record.group) {
      subject = call->second;
    }
    need =
        subject == nullptr ? need : need_for(group->second, *subject, missing_for(group->second, *subject));
    need.since = wait.since;
    need.site = wait.record.site.file != 0 ? wait.record.site : need.site;
    need.thread = id;
    need.asleep = true;
    need.failed = false;  // an earlier wait for the call may have passed its timeout
    need.draining = draining;
    need.timeout = timeout_of(wait.record);
    needs.push_back(need);
  }
}

// DDP, futures and device streams wait where the guard cannot see it, and a wait that has raised is over.
void Scene::add_unseen_waits(const Group& group) {
  std::set<std::tuple<Rank, journal::Lane, bool, Rank, std::uint64_t>> covered;
  std::set<const Entry*> awaited;
  for (const Need& need : needs) {
    if (need.group == &group) {
      awaited.insert(need.entry);
    }
  }
  Group::each_entry(group, [&](const Entry& entry) {
    const RankFacts* rank = facts(entry.rank);
    const bool held = rank != nullptr && rank->held_thread != 0;
    const journal::Call& call = entry.record.call;
    const bool message = call.point_to_point();
    if (!(entry.record.blocking || entry.future_taken || entry.failed || held ||
          (echoed(entry.rank) && !message))) {
      return;
    }
    // A rank's later calls add nothing to its first in a lane, or with a peer and tag.
    if (!covered
             .emplace(entry.rank, entry.record.lane, call.op == journal::Op::send,
                      message ? call.root : journal::kAnyRank - 1, message && !held ? call.parts : 0)
             .second &&
        !entry.failed) {
      return;
    }
    Need need = need_for(group, entry, missing_for(group, entry));
    // A message stays open until the source of a recv from any rank is known, whether it was met or not.
    if (message && need.missing.empty() && !held) {
      if (!entry.failed) {
        return;
      }
      need.missing = group.peers_of(entry);
    }
    if (held) {
      need.thread = rank->held_thread;
      need.since = rank->held_since;
      need.asleep = need.journal_full = true;
    } else if (const ThreadFacts* caller = thread(entry.rank, need.thread);
               caller != nullptr && entry.record.origin == Origin::ddp_gradients &&
               rank->sampled_at > entry.seen) {
      need.asleep = sleeps_in_backward(*rank, *caller);
    }
    if (!awaited.contains(&entry)) {
      needs.push_back(std::move(need));
    }
  });
}

void Scene::add_unfinished_calls(const Group& group) {
  if (group.unfinished.empty()) {
    return;
  }
  const auto call_of = [&](const Need& need) {
    const auto call = need.group == &group ? group.unfinished.find(need.rank) : group.unfinished.end();
    return call == group.unfinished.end() ? nullptr : &call->second;
  };
  std::set<Rank> explained;
  for (Need& need : needs) {
    if (const Entry* call = call_of(need); call != nullptr && unjoined(group).empty() &&
                                           need.entry != nullptr && need.entry->serial == call->serial &&
                                           !need.missing.empty()) {
      need.on_device = true;
      explained.insert(need.rank);
    }
  }
  // A barrier's thread has a wait in the journal too, which says less.
  std::erase_if(needs, [&](const Need& need) {
    const Entry* call = call_of(need);
    return call != nullptr && !explained.contains(need.rank) && need.thread == call->record.thread &&
           need.asleep && need.entry == nullptr;
  });
  std::vector<Rank> known = unjoined(group);
  std::erase_if(known, [&](Rank rank) { return facts(rank) == nullptr; });
  const RankList absent(std::move(known));
  for (const auto& [rank, call] : group.unfinished) {
    if (!explained.contains(rank)) {
      Need& need = needs.emplace_back(need_for(group, call, absent));
      need.since = std::max(call.seen, ledger.last_relief());
      need.on_device = true;
    }
  }
}

const std::vector<Rank>& Scene::unjoined(const Group& group) const {
  const auto [found, is_new] = unjoined_.try_emplace(&group);
  if (is_new) {
    std::ranges::copy_if(group.members, std::back_inserter(found->second),
                         [&](Rank rank) { return !ledger.rank(rank).joined; });
  }
  return found->second;
}

RankList Scene::missing_for(const Group& group, const Entry& entry) const {
  if (entry.record.call.point_to_point()) {
    return group.missing_for(entry);
  }
  const auto [found, is_new] =
      missing_.try_emplace({&group.lanes[static_cast<std::size_t>(entry.record.lane)], entry.number});
  return is_new ? found->second = group.missing_for(entry) : found->second;
}

bool Scene::echoed(Rank rank) const {
  return facts(rank) != nullptr && facts(rank)->raised &&
         facts(rank)->raised->cause == journal::Raised::Cause::echo;
}

bool Scene::reacts(Rank rank) const {
  const RankFacts* known = facts(rank);
  if (known == nullptr ||
      (known->raised && known->raised->cause == journal::Raised::Cause::own_before_echo)) {
    return false;
  }
  // A program may catch the echo and exit, and a launcher ends all ranks when one has ended.
  return echoed(rank) || ledger.rank(rank).wait_failed ||
         (!known->raised && dismissed(*known) && known->ending->at > first_ending_);
}

std::optional<Time> Scene::departure(const Group& group, Rank rank) const {
  const Closing* closing = closing_of(group, rank);
  closing = closing != nullptr ? closing : closing_of(ledger.default_group(), rank);
  if (closing != nullptr) {
    return closing->at + (closing->record.unwinding && !ended(rank) ? kUnwindingGrace - kGrace : Duration{});
  }
  return ended(rank) ? std::optional(facts(rank)->ending->at) : std::nullopt;
}

bool Scene::stands(const Need& need) const {
  return !need.failed && !ended(need.rank) && (need.asleep || !departure(*need.group, need.rank));
}

const Need* Scene::first_need(Rank rank) const {
  // What the main thread waits for says more than a listener's recv.
  const std::vector<const Need*>& own = needs_of(rank);
  const auto main = std::ranges::find(own, facts(rank) == nullptr ? 0 : facts(rank)->pid, &Need::thread);
  return main != own.end() ? *main : (own.empty() ? nullptr : own[0]);
}

const ThreadFacts* Scene::thread(Rank rank, std::int32_t id) const {
  if (facts(rank) == nullptr) {
    return nullptr;
  }
  const auto found = std::ranges::find(facts(rank)->threads, id, &ThreadFacts::id);
  return found == facts(rank)->threads.end() ? nullptr : &*found;
}

bool Scene::working(Rank rank) const { return facts(rank) != nullptr && facts(rank)->working; }

const Closing* closing_of(const Group& group, Rank rank) {
  const auto found = group.closed.find(rank);
  return found == group.closed.end() ? nullptr : &found->second;
}

bool dismissed(const RankFacts& facts) {
  if (facts.launched || !facts.ending || facts.ending->status || (!facts.ending->signal && facts.exiting)) {
    return false;
  }
  const int signal = facts.ending->signal.value_or(SIGTERM);
  return signal == SIGTERM || signal == SIGINT || signal == SIGHUP;
}

bool has_frame(const ThreadFacts& thread, std::string_view file_end, std::string_view function) {
  return std::ranges::any_of(thread.stack, [&](const journal::Frame& frame) {
    return frame.file.ends_with(file_end) && (function.empty() || frame.function == function);
  });
}

std::vector<Rank> minority_of(const std::vector<std::vector<Rank>>& camps, std::size_t unheard) {
  const auto largest = std::ranges::max_element(camps, {}, &std::vector<Rank>::size);
  std::vector<Rank> rest;
  for (auto camp = camps.begin(); camp != camps.end(); ++camp) {
    if (camp != largest) {
      if (camp->size() + unheard >= largest->size()) {
        return {};
      }
      rest.insert(rest.end(), camp->begin(), camp->end());
    }
  }
  std::ranges::sort(rest);
  return rest;
}

}  // namespace instep::judge
