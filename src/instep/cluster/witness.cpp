// The digests of a host's streams.

#include "instep/cluster/witness.hpp"

namespace instep::cluster {
namespace {

using journal::digest;
using judge::Entry;
using judge::Group;

// More than this wait for a later round.
constexpr std::size_t kMaxMessageStreams = 4096;

struct Stream {
  enum class Kind : std::uint8_t { collectives, messages, closing };
  // The weights of all parties add up to zero.
  struct Party {
    std::uint64_t weight = 0;
    std::vector<const Entry*> calls;
  };

  Kind kind = Kind::collectives;
  const Group* group = nullptr;
  journal::Lane lane = journal::Lane::cpu;
  Group::Address address;
  Rank sender = 0;
  std::vector<Party> present;
};
using Streams = std::map<StreamKey, Stream>;

StreamKey key_of(const Group& group, Stream::Kind kind, std::uint64_t detail) {
  return digest(digest(group.key, static_cast<std::uint64_t>(kind)), detail);
}

void add_collectives(const Group& group, Span here, Streams& streams) {
  for (auto member = group.places.lower_bound(here.first);
       member != group.places.end() && here.contains(member->first); ++member) {
    const Rank place = member->second;
    for (std::size_t lane = 0; lane < group.lanes.size(); ++lane) {
      const std::deque<Entry>& open = group.lanes[lane].open[place];
      if (open.empty()) {
        continue;
      }
      const Stream fresh{.group = &group, .lane = static_cast<journal::Lane>(lane)};
      Stream& stream = streams.try_emplace(key_of(group, fresh.kind, lane), fresh).first->second;
      Stream::Party& party =
          stream.present.emplace_back(Stream::Party{place == 0 ? 1 - group.members.size() : 1});
      std::ranges::transform(open, std::back_inserter(party.calls), [](const Entry& call) { return &call; });
    }
  }
}

void add_messages(const Group& group, Streams& streams) {
  for (const auto& [address, mailbox] : group.mailboxes) {
    const auto add = [&, &to = address](Rank sender, std::uint64_t weight, const Entry& call) {
      const Stream fresh{.kind = Stream::Kind::messages, .group = &group, .address = to, .sender = sender};
      const StreamKey key = key_of(group, fresh.kind, digest(digest(digest(0, sender), to.first), to.second));
      std::vector<Stream::Party>& present = streams.try_emplace(key, fresh).first->second.present;
      if (present.empty() || present.back().weight != weight) {
        present.push_back({weight});
      }
      present.back().calls.push_back(&call);
    };
    for (const auto& [sender, sends] : mailbox.sends) {
      for (const Entry& send : sends) {
        add(sender, 1, send);
      }
    }
    // Until the source of a recv from any rank is known, so is not which send a later recv meets.
    // Its own stream has no sender, and shows that it waits.
    for (const Entry& recv : mailbox.receives) {
      add(recv.source, ~std::uint64_t{0}, recv);
      if (recv.source == journal::kAnyRank) {
        break;
      }
    }
  }
}

Streams streams_of(const judge::Ledger& ledger, Span here, Time now) {
  Streams streams;
  Streams messages;
  for (const auto& [id, group] : ledger.groups()) {
    const std::size_t before = streams.size();
    add_collectives(group, here, streams);
    add_messages(group, messages);
    const bool has_calls = streams.size() != before || !group.mailboxes.empty() || !group.lost.empty();
    if (!group.closed.empty() && &group != &ledger.default_group() &&
        (!has_calls || std::ranges::all_of(group.closed, [&](const auto& it) {
          return now - it.second.at >= judge::Ledger::kEvidenceKept;
        }))) {
      streams[key_of(group, Stream::Kind::closing, 0)] = {.kind = Stream::Kind::closing, .group = &group};
    }
  }
  while (messages.size() > kMaxMessageStreams) {
    messages.erase(std::prev(messages.end()));
  }
  streams.merge(messages);
  return streams;
}

void add_to_sums(const journal::Call& call, std::uint64_t index, std::uint64_t weight, Digest& sums) {
  const auto dtype = static_cast<std::uint64_t>(call.dtype);
  if (call.point_to_point()) {
    sums.sum += weight * digest(digest(index, call.count), dtype);
    return;
  }
  const std::uint64_t form = digest(index, journal::fingerprint(call));
  const std::uint64_t balance = call.op == journal::Op::all_to_all ? call.parts * (2 * index + 1) : 0;
  sums.lenient_sum += weight * form + balance;
  sums.sum += weight * digest(form, dtype) + balance;
}

Digest digest_of(StreamKey key, const Stream& stream, std::uint32_t compare) {
  const auto members = static_cast<std::uint32_t>(stream.group->members.size());
  if (stream.kind == Stream::Kind::closing) {
    return {key, members, static_cast<std::uint32_t>(stream.group->closed.size()), 1};
  }
  Digest all{.stream = key,
             .parties = stream.kind == Stream::Kind::messages ? 2 : members,
             .present = static_cast<std::uint32_t>(stream.present.size()),
             .depth = UINT32_MAX};
  for (const Stream::Party& party : stream.present) {
    all.depth = std::min(all.depth, static_cast<std::uint32_t>(party.calls.size()));
    all.since = std::max(all.since.value_or(Time::min()), party.calls[0]->seen);
    for (std::size_t index = 0; index < compare && index < party.calls.size(); ++index) {
      add_to_sums(party.calls[index]->record.call, index, party.weight, all);
    }
  }
  return all;
}

void settle(const WorldProbe& probe, judge::Ledger& ledger, Span here, Time now) {
  const Streams streams = streams_of(ledger, here, now);
  std::vector<journal::GroupId> destroyed;
  for (const Advance& advance : probe.advances) {
    const auto found = streams.find(advance.stream);
    if (found == streams.end() || advance.settle == 0) {
      continue;
    }
    const Stream& stream = found->second;
    if (stream.kind == Stream::Kind::collectives) {
      ledger.settle(stream.group->id, stream.lane, advance.settle, now);
    } else if (stream.kind == Stream::Kind::messages) {
      ledger.settle(stream.group->id, stream.address, stream.sender, advance.settle, now);
    } else {
      destroyed.push_back(stream.group->id);
    }
  }
  std::ranges::for_each(destroyed, [&](journal::GroupId id) { ledger.forget(id); });
  for (const auto& [id, group] : ledger.groups()) {
    if (group.followed && std::ranges::count(probe.unfollow, group.key) != 0) {
      ledger.stop_following(id);
    }
  }
}

std::optional<Time> oldest_wait(const judge::Ledger& ledger, Span here) {
  std::optional<Time> oldest;
  const auto consider = [&](Time since) { oldest = std::min(oldest.value_or(since), since); };
  for (Rank rank = here.first; rank < here.end(); ++rank) {
    for (const auto& [thread, wait] : ledger.rank(rank).waits) {
      consider(wait.since);
    }
  }
  for (const auto& [id, group] : ledger.groups()) {
    for (const auto& [rank, call] : group.unfinished) {
      consider(call.seen);
    }
  }
  return oldest;
}

}  // namespace

WorldReport answer(const WorldProbe& probe, judge::Ledger& ledger, Span here,
                   std::span<const judge::RankFacts* const> facts, Time now) {
  settle(probe, ledger, here, now);
  WorldReport report{.world = probe.world,
                     .incidents = ledger.incidents(),
                     .waiting_since = oldest_wait(ledger, here),
                     .active_at = Time::min()};
  std::map<StreamKey, std::uint32_t> to_compare;
  for (const Advance& advance : probe.advances) {
    to_compare[advance.stream] = advance.compare;
  }
  for (const auto& [key, stream] : streams_of(ledger, here, now)) {
    report.digests.push_back(digest_of(key, stream, to_compare[key]));
  }
  for (const judge::RankFacts* rank : facts) {
    if (rank != nullptr) {
      report.incidents += (rank->raised ? 1 : 0) + (rank->ending ? 1 : 0);
      report.active_at = std::max(report.active_at, rank->last_progress);
    }
  }
  if (probe.testify) {
    report.testimony = testify(ledger, here, facts);
  }
  return report;
}

}  // namespace instep::cluster
