#include "instep/judge/scene.hpp"

#include <csignal>

#include "instep/os/process.hpp"

namespace instep::judge {
namespace {

using journal::Origin;

std::string_view purpose_of(Origin origin) {
  constexpr auto kPurposes =
      std::to_array<std::string_view>({"", ", DDP set-up", ", DDP buffers", ", DDP bucket order",
                                       ", DDP gradients", ", join", ", Python objects"});
  return kPurposes[static_cast<std::size_t>(origin) % kPurposes.size()];
}

std::optional<Duration> timeout_of(const journal::Record& record) {
  return record.timeout_ms == 0 ? std::nullopt
                                : std::optional<Duration>(std::chrono::milliseconds(record.timeout_ms));
}

Need need_for(const Group& group, const Entry& entry, std::vector<Rank> missing) {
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

}  // namespace

Scene::Scene(const Ledger& of, std::span<const RankFacts* const> known, Time at)
    : ledger(of), ranks(known), now(at), needs_by_rank_(of.size()) {
  for (Rank rank = 0; rank < ledger.size(); ++rank) {
    add_waits(rank);
    first_ending_ = ended(rank) ? std::min(first_ending_, facts(rank)->ending->at) : first_ending_;
  }
  for (const auto& [id, group] : ledger.groups()) {
    add_unseen_waits(group);
    for (const auto& [rank, entry] : group.lost) {
      needs.push_back(need_for(group, entry, group.peers_of(entry)));
    }
  }
  for (const Need& need : needs) {
    needs_by_rank_[need.rank].push_back(&need);
  }
}

void Scene::add_waits(Rank rank) {
  for (const auto& [id, wait] : ledger.rank(rank).waits) {
    const auto group = ledger.groups().find(wait.record.group);
    if (group == ledger.groups().end()) {
      continue;
    }
    const bool draining = wait.record.kind == journal::Record::Kind::drain_began;
    Need need{.rank = rank, .group = &group->second};
    const Serial awaited = wait.record.subject;
    const Entry* subject = nullptr;
    Group::each_entry(group->second, [&](const Entry& entry) {
      const bool drained =
          draining && !entry.record.call.point_to_point() && entry.record.lane == journal::Lane::cpu;
      subject = entry.rank == rank && (draining ? drained : entry.serial == awaited) ? &entry : subject;
    });
    need = subject == nullptr ? need : need_for(group->second, *subject, group->second.missing_for(*subject));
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
    Need need = need_for(group, entry, group.missing_for(entry));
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
      need.asleep = caller->blocked && !caller->stack.empty() &&
                    caller->stack[0].function == "_engine_run_backward" && rank->measured && !rank->working;
    }
    if (std::ranges::find(needs, &entry, &Need::entry) == needs.end()) {
      needs.push_back(std::move(need));
    }
  });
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

std::string Scene::name(const Group& group) const {
  return &group == &ledger.default_group()
             ? "default group"
             : "group " + printable(group.name, 8) + " of " + name_ranks(group.members);
}

RankLine Scene::line_at(Rank rank, std::string doing, journal::Site site) const {
  if (facts(rank) == nullptr || site.file == 0 || site.file > facts(rank)->files.size()) {
    return {rank, std::move(doing)};
  }
  return {rank, std::move(doing), facts(rank)->files[site.file - 1], static_cast<int>(site.line)};
}

RankLine Scene::line_in(Rank rank, std::string doing, const ThreadFacts* thread) const {
  const journal::Frame* frame =
      thread == nullptr ? nullptr : facts(rank)->interpreter.users_frame(thread->stack);
  return frame == nullptr ? RankLine{rank, std::move(doing)}
                          : RankLine{rank, std::move(doing), frame->file, frame->line};
}

RankLine Scene::line_of(const Entry& entry, const std::vector<Rank>& members) const {
  const Rank root = entry.record.call.root;
  std::string doing =
      describe(entry.record.call, root >= 0 && root < std::ssize(members) ? members[root] : root);
  return line_at(entry.rank, doing.append(purpose_of(entry.record.origin)), entry.record.site);
}

RankLine Scene::line_of(const Need& need) const {
  std::string doing = need.entry == nullptr ? (need.group->followed ? "waits for a call that all have made"
                                                                    : "waits for a call")
                                            : line_of(*need.entry, need.group->members).doing;
  if (need.group != &ledger.default_group()) {
    doing += " (" + name(*need.group) + ")";
  }
  if (need.journal_full) {
    return line_in(need.rank, "has too many calls open, first " + doing, thread(need.rank, need.thread));
  }
  return line_at(need.rank, need.draining ? "destroys the group, after " + doing : doing, need.site);
}

RankLine Scene::line_of_ending(Rank rank, const RankFacts& rank_facts) const {
  const std::string doing =
      rank_facts.ending ? describe(*rank_facts.ending, rank_facts.exiting.has_value()) : "exiting";
  if (rank_facts.crashed_thread != 0) {
    const RankLine own = line_in(rank, doing, thread(rank, rank_facts.crashed_thread));
    return own.file.empty() ? line_in(rank, doing, thread(rank, rank_facts.pid)) : own;
  }
  const Need* need = first_need(rank);
  return line_at(rank, doing, rank_facts.exiting.value_or(need != nullptr ? need->site : journal::Site{}));
}

RankLine Scene::line_of(Rank rank) const {
  const RankFacts* known = facts(rank);
  if (known == nullptr) {
    return {rank, "has not joined"};
  }
  if (known->raised && !echoed(rank)) {
    return {rank, "raised " + known->raised->type, known->raised->file, known->raised->line};
  }
  const Need* need = first_need(rank);
  // The wait of a thread that its process has left behind never ends in the journal.
  const bool left_behind = need != nullptr && known->exiting && need->asleep && need->thread != known->pid;
  if (need != nullptr && !left_behind && known->crashed_thread == 0 && !known->stopped) {
    return line_of(*need);
  }
  if (known->raised) {
    return {rank, "its collective failed", known->raised->file, known->raised->line};
  }
  const auto& closed = ledger.default_group().closed;
  if (const auto closing = closed.find(rank);
      closing != closed.end() && ledger.rank(rank).joined && !closing->second.record.at_exit) {
    return line_at(rank, "destroyed the group", closing->second.record.site);
  }
  if (known->ending || known->exiting) {
    return line_of_ending(rank, *known);
  }
  const ThreadFacts* main = thread(rank, known->pid);
  std::string doing = working(rank) ? "working" : "idle";
  if (known->stopped) {
    doing = "stopped by a signal";
  } else if (main != nullptr && has_frame(*main, "utils/data/dataloader.py", "_try_get_data")) {
    doing = "waits for data";
  } else if (!known->measured) {
    doing = "in no collective";
  }
  return line_in(rank, doing, main);
}

std::vector<RankLine> Scene::lines(const std::vector<RankLine>& given) const {
  std::vector<RankLine> all(ledger.size(), RankLine{-1});
  for (const RankLine& line : given) {
    all[line.rank] = line;
  }
  for (Rank rank = 0; rank < ledger.size(); ++rank) {
    all[rank] = all[rank].rank == rank ? all[rank] : line_of(rank);
  }
  return all;
}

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

std::string describe(const Ending& ending, bool noted_exit) {
  if (ending.signal) {
    return "killed by " + os::signal_name(*ending.signal);
  }
  if (ending.status.value_or(0) != 0) {
    return "exited with status " + std::to_string(ending.status.value_or(0));
  }
  return ending.status || noted_exit ? "exited" : "vanished";
}

std::string describe(Duration duration) {
  const auto seconds = std::chrono::round<std::chrono::seconds>(duration).count();
  return seconds < 120 ? std::to_string(std::max<std::int64_t>(1, seconds)) + " s"
                       : std::to_string(seconds / 60) + " min";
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
