// Matches one world's calls across its ranks. It keeps only those that are still open, and the waits.
#pragma once

#include <algorithm>
#include <array>
#include <deque>
#include <map>
#include <set>
#include <utility>

#include "instep/judge/facts.hpp"

namespace instep::judge {

using journal::GroupId;
using journal::Serial;

struct Entry {
  Rank rank = 0;  // as the user numbers it
  Serial serial{};
  journal::Record record;
  Time seen;
  std::uint64_t number = 0;             // of a collective in its lane, from 1
  std::optional<journal::Site> failed;  // where a wait for it raised
  Rank source = journal::kAnyRank;      // the peer of a message, within the group, once it is known
  bool after_failure = false;           // made after a wait of its rank had raised, as in a `finally` block
  bool future_taken = false;
};

struct Wait {
  journal::Record record;
  Time since;
};

struct Closing {
  journal::Record record;
  Time at;
};

struct Group {
  struct Lane {
    std::vector<std::deque<Entry>> open;  // for each member
    std::uint64_t matched = 0;
    std::size_t arrived = 0;  // members with an open call
  };
  // A receiver's place and a tag.
  using Address = std::pair<Rank, std::uint64_t>;
  // The sends and receives with one address.
  struct Mailbox {
    std::deque<Entry> receives;
    std::map<Rank, std::deque<Entry>> sends;
  };

  GroupId id = GroupId::none;
  std::uint64_t key = 0;  // the same on every host
  std::string name;
  std::vector<Rank> members;
  std::map<Rank, Rank> places;      // each member's index in `members`
  std::optional<Duration> timeout;  // unset where the user chose it, since the ranks then keep it themselves
  std::array<Lane, 3> lanes;
  std::map<Address, Mailbox> mailboxes;
  // A message that was paired still fails if its peer leaves without waiting for its own side.
  std::deque<Entry> paired;          // the last few
  std::map<Rank, Entry> lost;        // each rank's first of those that failed
  std::map<Rank, Entry> unfinished;  // each rank's oldest call that its device still has, matched or not
  std::map<Rank, Entry> broken;      // the call that each rank's backend has failed in
  std::map<Rank, Closing> closed;
  bool followed = true;  // false once its numbers can no longer be trusted

  // The ranks that have yet to make their side of the call. One is enough for a recv from any rank.
  [[nodiscard]] std::vector<Rank> missing_for(const Entry& entry) const;
  [[nodiscard]] std::vector<Rank> peers_of(const Entry& message) const;
  [[nodiscard]] Address address_of(const Entry& message) const;
  // The oldest recv that the sender's next message could meet.
  static const Entry* next_receive(const Mailbox& mailbox, Rank sender);

  // `Self` is Group, const or not.
  template <typename Self, typename Visit>
  static void each_entry(Self& group, Visit visit) {
    for (auto& lane : group.lanes) {
      for (auto queue = lane.open.begin(); lane.arrived != 0 && queue != lane.open.end(); ++queue) {
        std::for_each(queue->begin(), queue->end(), std::ref(visit));
      }
    }
    each_message(group, std::ref(visit));
  }

  template <typename Self, typename Visit>
  static void each_message(Self& group, Visit visit) {
    for (auto& [key, mailbox] : group.mailboxes) {
      std::for_each(mailbox.receives.begin(), mailbox.receives.end(), std::ref(visit));
      for (auto& [sender, queue] : mailbox.sends) {
        std::for_each(queue.begin(), queue.end(), std::ref(visit));
      }
    }
  }
};

class Ledger {
 public:
  // With this many calls open, a rank's next call waits.
  static constexpr std::size_t kMaxOpenCalls = 65536;

  // The open calls of a group that all have destroyed have had their verdict by then, or were only abandoned.
  static constexpr std::chrono::seconds kEvidenceKept{5};

  struct RankState {
    bool joined = false;
    std::size_t open_calls = 0;
    std::map<std::int32_t, Wait> waits;      // by thread
    std::vector<std::uint64_t> groups_made;  // a digest of each new_group's members, in order
    std::uint32_t backward_passes = 0;
    bool wait_failed = false;  // and none of its later collectives has matched, which would show recovery
  };
  // A call that passed the timeout that the user had set.
  struct Expiry {
    Entry entry;
    std::vector<Rank> members;
    std::vector<Rank> missing;
  };
  // Two calls that moved the same bytes under different dtypes.
  using Warning = std::pair<Entry, Entry>;

  Ledger(int size, GroupId default_group, std::optional<Duration> timeout);

  void join(Rank rank) { ranks_.at(rank).joined = true; }
  void add_group(GroupId id, std::string name, std::vector<Rank> members, std::optional<Duration> timeout,
                 std::uint64_t key = 0);
  void note_new_group(Rank rank, const std::vector<Rank>& members);
  void apply(Rank rank, Serial serial, const journal::Record& record, Time now);
  std::vector<Warning> take_warnings() { return std::exchange(warnings_, {}); }

  // For a host that sees only its own ranks. All parties have made their oldest `count` calls alike.
  void settle(GroupId id, journal::Lane lane, std::size_t count, Time now);
  void settle(GroupId id, Group::Address address, Rank sender, std::size_t count, Time now);
  void forget(GroupId id) {
    stop_following(id);
    groups_.erase(id);
  }
  void stop_following(GroupId id) { stop_following(groups_.at(id)); }
  // Counts the records that may lead to a verdict without anybody waiting.
  [[nodiscard]] std::uint64_t incidents() const { return incidents_; }

  // For joining such hosts' ledgers into one. Calls are matched as they are restored.
  void restore(Rank rank, RankState state) { ranks_.at(rank) = std::move(state); }
  void restore(Rank rank, const Wait& wait) { ranks_.at(rank).waits[wait.record.thread] = wait; }
  void restore(const Entry& entry);
  void restore(Expiry expiry) { expiry_ = std::move(expiry); }
  void restore_relief(Time at) { last_relief_ = std::max(last_relief_, at); }
  Group& group_to_restore(GroupId id) { return groups_.at(id); }

  [[nodiscard]] int size() const { return static_cast<int>(ranks_.size()); }
  [[nodiscard]] const RankState& rank(Rank rank) const { return ranks_[rank]; }
  [[nodiscard]] const std::map<GroupId, Group>& groups() const { return groups_; }
  [[nodiscard]] const Group& default_group() const { return groups_.at(default_group_); }
  [[nodiscard]] const std::optional<Expiry>& expiry() const { return expiry_; }
  // When a call that had long been open was last matched. Whatever a device had queued behind it starts then.
  [[nodiscard]] Time last_relief() const { return last_relief_; }

 private:
  void add_collective(Group& group, Entry entry);
  void add_message(Group& group, const Entry& entry);
  void pair_messages(Group& group, Group::Address address);
  void retire_collective(Group::Lane& lane, std::deque<Entry>& queue, Time now);
  void retire_message(Group& group, const Entry& side);
  static void tidy_messages(Group& group, Group::Address address);
  void note_match(Time first_call, Time last_call);
  void amend(Group& group, Rank rank, const journal::Record& record);
  void close(Group& group, Rank rank, const journal::Record& record, Time now);
  void stop_following(Group& group);
  bool agree(const Entry& first, const Entry& second);

  std::vector<RankState> ranks_;
  GroupId default_group_;
  std::map<GroupId, Group> groups_;
  // Groups that all members have destroyed with calls still open, which are evidence for a while.
  std::deque<std::pair<GroupId, Time>> destroyed_;
  std::optional<Expiry> expiry_;
  Time last_relief_ = Time::min();
  std::uint64_t incidents_ = 0;
  std::vector<Warning> warnings_;
  std::set<std::pair<journal::Op, std::uint32_t>> warned_lines_;
};

}  // namespace instep::judge
