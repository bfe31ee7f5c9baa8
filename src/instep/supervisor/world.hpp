// The ranks of one default group, from init_process_group to their leaving, and the memory of their groups.
#pragma once

#include <map>
#include <memory>

#include "instep/cluster/testimony.hpp"
#include "instep/collective/segment.hpp"
#include "instep/judge/judge.hpp"
#include "instep/supervisor/process.hpp"

namespace instep::supervisor {

using journal::GroupId;
using journal::Rank;

std::optional<os::Duration> default_timeout(std::int64_t timeout_ms);

inline GroupId take_id(GroupId& next) {
  return std::exchange(next, GroupId{static_cast<std::uint32_t>(next) + 1});
}

class World {
 public:
  World(GroupId default_group, const journal::Join& join, bool reused_place);
  // A world of all the job's hosts, of which this one has the ranks `here`. The coordinator judges it.
  World(GroupId default_group, cluster::WorldKey shared_key, int size, cluster::Span here);

  [[nodiscard]] bool is_shared() const { return key != cluster::kLaunch; }
  cluster::WorldReport answer(const cluster::WorldProbe& probe, os::Time now);
  void set_timeout(std::int64_t timeout_ms);

  [[nodiscard]] bool admits(const journal::Join& join) const;
  void seat(Rank rank, std::shared_ptr<Process> process);
  // Names the process that should take the seat, so that a verdict can say what it does instead.
  void expect(Rank rank, std::shared_ptr<Process> process);
  // The process has joined another world. What happens to it from now on is that world's affair.
  void release(Rank rank);
  [[nodiscard]] bool joined(Rank rank) const { return ledger_.rank(rank).joined; }
  [[nodiscard]] bool complete() const;

  // Returns none for a rank that is no member. Takes `next_id` if the group is new.
  GroupId new_group(Rank rank, const journal::NewGroup& request, GroupId& next_id);
  // Decided at the first request, so that all members get one answer. The descriptor is the segment's, or -1.
  std::pair<journal::Route, int> route(GroupId id, journal::Route wanted);

  // The descriptors of a Job group's segment and board. None while a rank has yet to join.
  std::vector<int> board(GroupId id);

  void apply(Rank rank, journal::Serial serial, const journal::Record& record, os::Time now);
  [[nodiscard]] bool must_hold(Rank rank) const;
  [[nodiscard]] bool awaits_peers(Rank rank) const { return ledger_.rank(rank).open_calls > 0; }
  // As on NCCL, where the call returns at once, and its rank blocks in whatever reads the result.
  [[nodiscard]] bool is_awaited_unseen(const journal::Record& call) const;
  // A standing receive, or another backend's call on a thread, holds up no rank that has made `last_call`.
  [[nodiscard]] bool is_held_up(Rank rank, const journal::Record& last_call) const;
  void depart(Rank rank);
  [[nodiscard]] const judge::Ledger& ledger() const { return ledger_; }
  // Equal, on every host, for the members that have made the same calls in the group.
  [[nodiscard]] std::optional<std::uint64_t> moment_of(GroupId group_id, Rank rank) const;

  [[nodiscard]] judge::Opinion examine(const judge::Policy& policy, os::Time now) const;
  [[nodiscard]] std::optional<judge::Notice> notice_idleness(const judge::Policy& policy, os::Time now) const;
  std::vector<judge::Verdict> take_warnings();
  // Makes the calls that wait in it raise.
  void break_groups();

  // The processes that have not moved on to another world, by rank; null for the others.
  [[nodiscard]] std::vector<std::shared_ptr<Process>> processes() const;
  [[nodiscard]] bool regrouped() const;
  [[nodiscard]] bool deserted() const;

  const GroupId id;
  const std::string meeting_place;
  const bool reused;
  const cluster::WorldKey key = cluster::kLaunch;
  bool retired = false;            // the coordinator has done with it
  bool of_launched_ranks = false;  // as opposed to processes that those, or a watched command, started
  bool settled = false;            // it has had its verdict, or needs none

  // For the supervisor's pacing of samples and notices.
  os::Time sampled_at{};
  os::Time noticed_wait{};
  os::Time next_notice{};
  os::Time stop_at = os::kNever;

 private:
  struct Seat {
    std::shared_ptr<Process> process;
    std::optional<judge::RankFacts> last_facts;  // once released
    bool failed = false;
    // How often it has made each group, which tells a group from an earlier one of the same name.
    std::map<std::uint64_t, int> made;
  };
  struct Group {
    std::vector<Rank> members;  // on this host
    bool spans_hosts = false;
    bool even = true;  // each of its hosts has as many members
    std::optional<std::pair<std::uint64_t, int>> key;
    std::optional<journal::Route> route;
    os::Descriptor memory;
    os::Descriptor board;
    std::optional<collective::Segment> segment;
    std::size_t closed = 0;
  };

  [[nodiscard]] std::vector<const judge::RankFacts*> facts() const;
  static void depart(const Group& group, Rank rank);
  Group& add_group(GroupId group_id, const std::vector<Rank>& members);
  void make_segment(Group& group);

  cluster::Span here_;
  judge::Ledger ledger_;
  std::vector<Seat> seats_;
  std::map<GroupId, Group> groups_;
  bool broken_ = false;
};

}  // namespace instep::supervisor
