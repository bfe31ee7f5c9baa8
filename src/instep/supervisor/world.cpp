#include "instep/supervisor/world.hpp"

#include <numeric>

#include "instep/cluster/witness.hpp"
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
      here_{0, join.size},
      ledger_(join.size, default_group, default_timeout(join.timeout_ms)),
      seats_(join.size) {
  add_group(id, ledger_.default_group().members);
}

World::World(GroupId default_group, cluster::WorldKey shared_key, int size, cluster::Span here)
    : id(default_group),
      reused(false),
      key(shared_key),
      of_launched_ranks(true),
      here_(here),
      ledger_(size, default_group, std::nullopt),
      seats_(size) {
  add_group(id, ledger_.default_group().members);
  // Whether those have joined is for their own hosts to say.
  for (Rank rank = 0; rank < size; ++rank) {
    if (!here.contains(rank)) {
      ledger_.join(rank);
    }
  }
}

void World::set_timeout(std::int64_t timeout_ms) {
  ledger_.group_to_restore(id).timeout = default_timeout(timeout_ms);
}

cluster::WorldReport World::answer(const cluster::WorldProbe& probe, os::Time now) {
  const std::vector<const judge::RankFacts*> all = facts();
  cluster::WorldReport report =
      cluster::answer(probe, ledger_, here_, std::span(all).subspan(here_.first, here_.count), now);
  report.deserted = deserted();
  return report;
}

World::Group& World::add_group(GroupId group_id, const std::vector<Rank>& members) {
  Group& group = groups_[group_id];
  std::map<int, std::size_t> by_host;
  for (const Rank rank : members) {
    ++by_host[rank / here_.count];
    if (here_.contains(rank)) {
      group.members.push_back(rank);
    }
  }
  group.spans_hosts = by_host.size() > 1;
  group.even =
      std::ranges::all_of(by_host, [&](const auto& host) { return host.second == group.members.size(); });
  return group;
}

bool World::admits(const journal::Join& join) const {
  // Whoever comes after a member has failed belongs to the next attempt.
  return !is_shared() && join.meeting_place == meeting_place && join.size == ledger_.size() &&
         !joined(join.rank) && std::ranges::none_of(seats_, &Seat::failed);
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
  const std::uint64_t name = std::accumulate(
      request.name.begin(), request.name.end(), std::uint64_t{0},
      [](std::uint64_t so_far, unsigned char letter) { return journal::digest(so_far, letter); });
  const std::uint64_t identity = std::accumulate(members.begin(), members.end(), name, journal::digest);
  const std::pair making{identity, seats_[rank].made[identity]++};
  const auto known =
      std::ranges::find_if(groups_, [&](const auto& group) { return group.second.key == making; });
  if (known != groups_.end()) {
    return known->first;
  }
  const GroupId made = take_id(next_id);
  add_group(made, members).key = making;
  ledger_.add_group(made, request.name, members, default_timeout(request.timeout_ms),
                    journal::digest(identity, making.second));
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
    } else if (group.route == Route::shared_memory && group.spans_hosts) {
      group.route = group.even && size > 1 ? Route::two_levels : Route::gloo;
    }
    if (group.route == Route::shared_memory || group.route == Route::two_levels) {
      make_segment(group);
    }
  }
  return {*group.route, group.memory.get()};
}

void World::make_segment(Group& group) {
  // In two levels, a thread of Gloo works beside each rank.
  const int busy_threads = here_.count * (group.route == Route::two_levels ? 2 : 1);
  group.memory =
      collective::Segment::create(static_cast<int>(group.members.size()), busy_threads > os::usable_cores());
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

std::vector<int> World::board(GroupId group_id) {
  const auto found = groups_.find(group_id);
  if (!complete() || found == groups_.end() || here_.count > collective::kMaxRanks) {
    return {};
  }
  Group& group = found->second;
  if (!group.board) {
    make_segment(group);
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

// Only Gloo's groups ask for a route.
bool World::is_awaited_unseen(const journal::Record& call) const {
  const auto found = groups_.find(call.group);
  return call.lane == journal::Lane::device || (call.lane == journal::Lane::cpu && found != groups_.end() &&
                                                !found->second.route && !found->second.board);
}

bool World::is_held_up(Rank rank, const journal::Record& last_call) const {
  return awaits_peers(rank) && std::ranges::any_of(ledger_.groups(), [&](const auto& named) {
           const judge::Group& group = named.second;
           const auto place = group.places.find(rank);
           bool is_open = place != group.places.end() &&
                          !group.lanes[static_cast<std::size_t>(last_call.lane)].open[place->second].empty();
           if (last_call.call.point_to_point() && group.id == last_call.group) {
             judge::Group::each_message(group, [&](const judge::Entry& it) { is_open |= it.rank == rank; });
           }
           return is_open;
         });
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
  return std::ranges::all_of(std::span(seats_).subspan(here_.first, here_.count),
                             [](const Seat& seat) { return seat.last_facts.has_value(); });
}

// A world with an empty seat waits for it while anyone is left, since not every backend makes ranks wait.
bool World::deserted() const {
  const bool full = complete() || std::ranges::any_of(seats_, &Seat::failed);
  for (Rank rank = here_.first; rank < here_.end(); ++rank) {
    const Seat& seat = seats_[rank];
    const auto closing = ledger_.default_group().closed.find(rank);
    const bool closed = closing != ledger_.default_group().closed.end() && !closing->second.record.unwinding;
    const bool ended = seat.process && seat.process->facts.ending;
    // In a shared world, the ranks of another host may still need one that has yet to join.
    if ((joined(rank) || is_shared()) && !ended &&
        !(full && (seat.last_facts || (closed && stop_at == os::kNever)))) {
      return false;
    }
  }
  return true;
}

}  // namespace instep::supervisor
