#include "instep/supervisor/world.hpp"

#include <numeric>

#include "instep/os/process.hpp"
#include "instep/step/board.hpp"

namespace instep::supervisor {

using journal::Route;

std::optional<os::Duration> default_timeout(std::int64_t timeout_ms) {
  constexpr std::int64_t kYear = std::int64_t{365} * 24 * 3600 * 1000;
  return timeout_ms <= 0
             ? std::nullopt
             : std::optional<os::Duration>(std::chrono::milliseconds(std::min(timeout_ms, kYear)));
}

World::World(GroupId default_group, const journal::Join& join, bool reused_place)
    : id(default_group),
      meeting_place(join.meeting_place),
      reused(reused_place),
      ledger_(join.size, default_group, default_timeout(join.timeout_ms)),
      seats_(join.size) {
  groups_[id].members = ledger_.default_group().members;
}

bool World::admits(const journal::Join& join) const {
  // Whoever comes after a member has failed belongs to the next attempt.
  return join.meeting_place == meeting_place && join.size == ledger_.size() && !joined(join.rank) &&
         std::ranges::none_of(seats_, &Seat::failed);
}

void World::seat(Rank rank, std::shared_ptr<Process> process) {
  seats_[rank].process = std::move(process);
  ledger_.join(rank);
}

void World::expect(Rank rank, std::shared_ptr<Process> process) {
  if (!joined(rank)) {
    seats_[rank].process = std::move(process);
  }
}

void World::release(Rank rank) {
  Seat& seat = seats_[rank];
  seat.last_facts = std::exchange(seat.process, nullptr)->facts;
  for (const auto& [group_id, group] : groups_) {
    depart(group, rank);
  }
}

bool World::complete() const {
  return std::ranges::all_of(ledger_.default_group().members, [&](Rank rank) { return joined(rank); });
}

GroupId World::new_group(Rank rank, const journal::NewGroup& request, GroupId& next_id) {
  const std::vector<Rank>& members = request.members;
  ledger_.note_new_group(rank, members);
  const std::set<Rank> distinct(members.begin(), members.end());
  if (!distinct.contains(rank) || distinct.size() != members.size() || *distinct.begin() < 0 ||
      *distinct.rbegin() >= ledger_.size()) {
    return GroupId::none;
  }
  const std::uint64_t identity = std::accumulate(members.begin(), members.end(),
                                                 std::hash<std::string>{}(request.name), journal::digest);
  const std::pair key{identity, seats_[rank].made[identity]++};
  const auto known =
      std::ranges::find_if(groups_, [&](const auto& group) { return group.second.key == key; });
  if (known != groups_.end()) {
    return known->first;
  }
  const GroupId made = take_id(next_id);
  groups_[made].members = members;
  groups_[made].key = key;
  ledger_.add_group(made, request.name, members, default_timeout(request.timeout_ms));
  return made;
}

std::pair<Route, int> World::route(GroupId group_id, Route wanted) {
  const auto found = groups_.find(group_id);
  if (found == groups_.end()) {
    return {Route::stock, -1};
  }
  Group& group = found->second;
  const auto size = static_cast<int>(group.members.size());
  // Gloo has connected the group, so every member that has a guard and is on this host has joined by now.
  if (!group.route) {
    group.route = size > collective::kMaxRanks ? std::min(wanted, Route::gloo) : wanted;
    if (!std::ranges::all_of(group.members, [&](Rank rank) { return joined(rank); })) {
      group.route = Route::stock;
    } else if (group.route == Route::shared_memory) {
      group.memory = collective::Segment::create(size, ledger_.size() > os::usable_cores());
      group.segment.emplace(group.memory);
      for (const Rank rank : group.members) {
        if (!seats_[rank].process || seats_[rank].process->facts.ending) {
          depart(group, rank);
        }
      }
      if (broken_) {
        group.segment->break_group({collective::Reason::verdict});
      }
    }
  }
  return {*group.route, group.memory.get()};
}

std::vector<int> World::board(GroupId group_id) {
  if (!complete() || route(group_id, Route::shared_memory).first != Route::shared_memory) {
    return {};
  }
  Group& group = groups_.at(group_id);
  if (!group.board) {
    group.board = os::create_shared_memory("instep-board", step::Board::bytes_for(ledger_.size()));
  }
  return {group.memory.get(), group.board.get()};
}

void World::apply(Rank rank, journal::Serial serial, const journal::Record& record, os::Time now) {
  if (!settled || record.kind != journal::Record::Kind::call) {
    ledger_.apply(rank, serial, record, now);
  }
  if (record.kind != journal::Record::Kind::closed) {
    return;
  }
  seats_[rank].failed |= record.unwinding && record.group == id;
  if (const auto group = groups_.find(record.group); group != groups_.end()) {
    depart(group->second, rank);
    if (++group->second.closed == group->second.members.size()) {
      groups_.erase(group);
    }
  }
}

bool World::must_hold(Rank rank) const {
  return !settled && ledger_.rank(rank).open_calls >= judge::Ledger::kMaxOpenCalls;
}

void World::depart(const Group& group, Rank rank) {
  const auto place = std::ranges::find(group.members, rank);
  if (group.segment && place != group.members.end()) {
    group.segment->depart(static_cast<Rank>(place - group.members.begin()));
  }
}

void World::depart(Rank rank) {
  seats_[rank].failed |= !ledger_.default_group().closed.contains(rank);
  for (const auto& [group_id, group] : groups_) {
    depart(group, rank);
  }
}

std::vector<const judge::RankFacts*> World::facts() const {
  std::vector<const judge::RankFacts*> all;
  for (const Seat& seat : seats_) {
    const judge::RankFacts* last = seat.last_facts ? &*seat.last_facts : nullptr;
    all.push_back(seat.process ? &seat.process->facts : last);
  }
  return all;
}

judge::Opinion World::examine(const judge::Policy& policy, os::Time now) const {
  return settled ? judge::Opinion{} : judge::examine(ledger_, facts(), policy, now);
}

std::optional<judge::Notice> World::notice_idleness(const judge::Policy& policy, os::Time now) const {
  return judge::notice_idleness(ledger_, facts(), policy, now);
}

std::vector<judge::Verdict> World::take_warnings() {
  std::vector<judge::Verdict> warnings;
  for (const judge::Ledger::Warning& warning : ledger_.take_warnings()) {
    warnings.push_back(judge::describe_warning(ledger_, facts(), warning));
  }
  return warnings;
}

void World::break_groups() {
  broken_ = true;
  for (const auto& [group_id, group] : groups_) {
    if (group.segment) {
      group.segment->break_group({collective::Reason::verdict});
    }
  }
  for (const auto& process : processes()) {
    if (process && process->journal) {
      process->journal->announce_verdict(id);
    }
  }
}

std::vector<std::shared_ptr<Process>> World::processes() const {
  std::vector<std::shared_ptr<Process>> all;
  std::ranges::transform(seats_, std::back_inserter(all), &Seat::process);
  return all;
}

bool World::regrouped() const {
  return std::ranges::all_of(seats_, [](const Seat& seat) { return seat.last_facts.has_value(); });
}

// A world with an empty seat waits for it while anyone is left, since not every backend makes ranks wait.
bool World::deserted() const {
  const bool full = complete() || std::ranges::any_of(seats_, &Seat::failed);
  for (Rank rank = 0; rank < ledger_.size(); ++rank) {
    const Seat& seat = seats_[rank];
    const auto closing = ledger_.default_group().closed.find(rank);
    const bool closed = closing != ledger_.default_group().closed.end() && !closing->second.record.unwinding;
    const bool ended = seat.process && seat.process->facts.ending;
    if (joined(rank) && !ended && !(full && (seat.last_facts || (closed && stop_at == os::kNever)))) {
      return false;
    }
  }
  return true;
}

}  // namespace instep::supervisor
