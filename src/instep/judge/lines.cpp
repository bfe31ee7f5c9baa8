// Puts a scene into words: what each rank is doing, and at which line.

#include "instep/judge/scene.hpp"
#include "instep/os/process.hpp"

namespace instep::judge {
namespace {

using journal::Origin;

std::string_view purpose_of(Origin origin) {
  constexpr auto kPurposes = std::to_array<std::string_view>(
      {"", ", DDP set-up", ", DDP buffers", ", DDP bucket order", ", DDP gradients", ", join",
       ", Python objects", ", checkpoint", ", evaluation", ", metric", ", DTensor", ", FSDP", ", pipeline"});
  return kPurposes[static_cast<std::size_t>(origin) % kPurposes.size()];
}

}  // namespace

std::string Scene::name(const Group& group) const {
  if (group.name == journal::kJobGroup) {
    return group.name;
  }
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
  } else if (known->data_wait.worker != 0 ||
             (main != nullptr && has_frame(*main, "utils/data/dataloader.py", "_try_get_data"))) {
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

std::string describe(const Ending& ending, bool noted_exit) {
  if (ending.signal) {
    return "killed by " + os::signal_name(*ending.signal);
  }
  if (ending.status.value_or(0) != 0) {
    return "exited with status " + std::to_string(ending.status.value_or(0));
  }
  return ending.status || noted_exit ? "exited" : "vanished";
}

}  // namespace instep::judge
