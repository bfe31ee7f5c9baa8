// What a host tells of one world: digests in every round, and the details only when it is asked.
#pragma once

#include "instep/judge/ledger.hpp"

namespace instep::cluster {

using journal::Rank;
using os::Duration;
using os::Time;

// Counts a generation's worlds from 1. The launch stands for ranks that are in none.
using WorldKey = std::uint32_t;
inline constexpr WorldKey kLaunch = 0;

// These are the same on all hosts.
using GroupKey = std::uint64_t;
using StreamKey = std::uint64_t;

// The details hold this many calls of each party to a stream.
inline constexpr std::uint32_t kCallsInDetail = 32;

// Ranks that follow each other, as those of one host do.
struct Span {
  Rank first = 0;
  Rank count = 0;

  [[nodiscard]] Rank end() const { return first + count; }
  [[nodiscard]] bool contains(Rank rank) const { return rank >= first && rank < end(); }
};

// A stream is a sequence of calls that its parties must make alike: a group's collectives in one lane, the
// messages between two ranks under one tag, or the destruction of a group.
struct Digest {
  StreamKey stream = 0;
  std::uint32_t parties = 0;
  std::uint32_t present = 0;  // of those on this host, with a call open
  std::uint32_t depth = 0;    // the calls that each of these has open
  // Of the calls that were to be compared. Over all hosts, each adds up to zero if they match. The second
  // passes over what may differ: the dtype of bytes that are only moved, and the size of a recv's buffer.
  std::uint64_t sum = 0;
  std::uint64_t lenient_sum = 0;
  std::optional<Time> since;  // when the last of them made its first open call
  auto fields() { return std::tie(stream, parties, present, depth, sum, lenient_sum, since); }
};

// What to do with a stream's oldest calls: forget some, since all have made them alike, and then sum some.
struct Advance {
  StreamKey stream = 0;
  std::uint32_t settle = 0;
  std::uint32_t compare = 0;
  auto fields() { return std::tie(stream, settle, compare); }
};

// Ranks at even steps, of which most groups need only one.
struct Stride {
  Rank first = 0;
  Rank count = 0;
  Rank step = 0;
  auto fields() { return std::tie(first, count, step); }
};

struct GroupAccount {
  GroupKey key = 0;
  std::string name;
  std::vector<Stride> members;
  std::optional<Duration> timeout;
  bool followed = true;
  std::vector<std::uint64_t> matched;  // by lane
  std::vector<judge::Entry> open;
  std::vector<judge::Entry> lost;
  std::vector<judge::Entry> unfinished;
  std::vector<judge::Entry> broken;
  std::vector<std::pair<Rank, judge::Closing>> closed;
  std::vector<std::pair<Rank, judge::Wait>> waits;
  // A call that passed the user's timeout, and the ranks that this host knows to have missed it.
  std::optional<std::pair<judge::Entry, std::vector<Rank>>> expired;
  auto fields() {
    return std::tie(key, name, members, timeout, followed, matched, open, lost, unfinished, broken, closed,
                    waits, expired);
  }
};

struct RankAccount {
  std::optional<judge::RankFacts> facts;
  bool joined = false;
  bool wait_failed = false;
  std::uint32_t backward_passes = 0;
  std::vector<std::uint64_t> groups_made;
  auto fields() { return std::tie(facts, joined, wait_failed, backward_passes, groups_made); }
};

struct Testimony {
  std::vector<RankAccount> ranks;    // of this host
  std::vector<GroupAccount> groups;  // the default group is first
  Time last_relief;
  bool cut = false;  // a stream has more calls open than are here
  auto fields() { return std::tie(ranks, groups, last_relief, cut); }
};

struct WorldProbe {
  WorldKey world = kLaunch;
  std::vector<Advance> advances;
  std::vector<GroupKey> unfollow;  // since another host can no longer number their calls
  bool testify = false;
  bool retire = false;  // nothing more will be asked of it
  auto fields() { return std::tie(world, advances, unfollow, testify, retire); }
};

struct WorldReport {
  WorldKey world = kLaunch;
  std::vector<Digest> digests;
  std::uint64_t incidents = 0;        // counts deaths, errors and departures
  std::optional<Time> waiting_since;  // the oldest wait, also in a call that all have made
  Time active_at;                     // when a rank last made progress
  bool deserted = false;
  std::optional<Duration> step_timeout;
  std::optional<Testimony> testimony;
  auto fields() {
    return std::tie(world, digests, incidents, waiting_since, active_at, deserted, step_timeout, testimony);
  }
};

// A shorter wait is part of any healthy job.
inline constexpr std::chrono::milliseconds kStandstill{300};

std::vector<Stride> strides_of(const std::vector<Rank>& ranks);
// Empty unless they are distinct ranks of a world of this size.
std::vector<Rank> ranks_of(const std::vector<Stride>& strides, int size);

}  // namespace instep::cluster
