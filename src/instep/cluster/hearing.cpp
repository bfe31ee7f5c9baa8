#include "instep/cluster/hearing.hpp"

namespace instep::cluster {
namespace {

using journal::GroupId;
using judge::Entry;
using judge::Group;

constexpr GroupId kDefaultGroup{1};

template <typename WithRecord>
WithRecord in_group(WithRecord it, const Group& group) {
  it.record.group = group.id;
  return it;
}

}  // namespace

Hearing::Hearing(std::span<const Testimony* const> hosts, int ranks_per_host)
    : ledger(static_cast<int>(hosts.size()) * ranks_per_host, kDefaultGroup, std::nullopt),
      facts(ledger.size()) {
  std::map<GroupKey, Joint> joints{{ledger.default_group().key, {kDefaultGroup}}};
  Span host{0, ranks_per_host};
  for (const Testimony* testimony : hosts) {
    for (Rank rank = host.first; rank < host.end() && rank - host.first < std::ssize(testimony->ranks);
         ++rank) {
      const RankAccount& account = testimony->ranks[rank - host.first];
      facts[rank] = account.facts ? &*account.facts : nullptr;
      ledger.restore(rank, {.joined = account.joined && account.facts,
                            .groups_made = account.groups_made,
                            .backward_passes = account.backward_passes,
                            .wait_failed = account.wait_failed});
    }
    for (const GroupAccount& account : testimony->groups) {
      const GroupId next{static_cast<std::uint32_t>(joints.size() + 1)};
      joints.try_emplace(account.key, Joint{next}).first->second.accounts.emplace_back(host, &account);
    }
    ledger.restore_relief(testimony->last_relief);
    host.first += ranks_per_host;
  }
  for (const auto& [key, joint] : joints) {
    if (!joint.accounts.empty()) {
      add_group(key, joint);
    }
  }
}

void Hearing::add_group(GroupKey key, const Joint& joint) {
  if (const GroupAccount& first = *joint.accounts[0].second; joint.id != kDefaultGroup) {
    ledger.add_group(joint.id, first.name, ranks_of(first.members, ledger.size()), std::nullopt, key);
  }
  Group& group = ledger.group_to_restore(joint.id);
  bool some_follow = false;
  for (const auto& [host, account] : joint.accounts) {
    group.timeout = std::max(group.timeout, account->timeout);
    group.followed &= account->followed;
    some_follow |= account->followed;
    for (std::size_t lane = 0; lane < std::min(group.lanes.size(), account->matched.size()); ++lane) {
      group.lanes[lane].matched = std::max(group.lanes[lane].matched, account->matched[lane]);
    }
  }
  if (some_follow && !group.followed) {
    to_unfollow.push_back(key);
  }
  add_expiry(group, joint);
  for (const auto& [host, account] : joint.accounts) {
    add_account(group, host, *account);
  }
}

bool Hearing::is_party(const Group& group, Span host, Rank rank) const {
  return host.contains(rank) && facts[rank] != nullptr && group.places.contains(rank);
}

bool Hearing::makes_sense(const Group& group, Span host, const Entry& entry) const {
  const journal::Call& call = entry.record.call;
  const auto is_place = [&](Rank place) {
    return place >= journal::kAnyRank && place < std::ssize(group.members);
  };
  return is_party(group, host, entry.rank) && is_place(entry.source) &&
         (call.op != journal::Op::send || entry.source == journal::kAnyRank || entry.source == call.root);
}

void Hearing::add_account(Group& group, Span host, const GroupAccount& account) {
  for (const Entry& entry : account.open) {
    if (group.followed && makes_sense(group, host, entry)) {
      ledger.restore(in_group(entry, group));
    }
  }
  const auto add_all = [&](const std::vector<Entry>& entries, std::map<Rank, Entry>& into) {
    for (const Entry& entry : entries) {
      if (makes_sense(group, host, entry)) {
        into.try_emplace(entry.rank, in_group(entry, group));
      }
    }
  };
  add_all(account.lost, group.lost);
  add_all(account.unfinished, group.unfinished);
  add_all(account.broken, group.broken);
  for (const auto& [rank, closing] : account.closed) {
    if (is_party(group, host, rank)) {
      group.closed.try_emplace(rank, in_group(closing, group));
    }
  }
  for (const auto& [rank, wait] : account.waits) {
    if (is_party(group, host, rank)) {
      ledger.restore(rank, in_group(wait, group));
    }
  }
}

// A host whose own call expired knows which of its ranks missed it. The others still have their calls open.
void Hearing::add_expiry(const Group& group, const Joint& joint) {
  const auto expired = std::ranges::find_if(joint.accounts, [&](const auto& it) {
    return it.second->expired && makes_sense(group, it.first, it.second->expired->first);
  });
  if (expired == joint.accounts.end() || ledger.expiry()) {
    return;
  }
  const Entry& call = expired->second->expired->first;
  const bool message = call.record.call.point_to_point();
  std::set<Rank> missing(group.members.begin(), group.members.end());
  if (message) {
    std::erase_if(missing,
                  [&](Rank rank) { return std::ranges::count(expired->second->expired->second, rank) == 0; });
  }
  for (const auto& [host, account] : message ? decltype(joint.accounts){} : joint.accounts) {
    for (Rank rank = host.first; rank < host.end(); ++rank) {
      const auto lane = static_cast<std::size_t>(call.record.lane);
      const std::uint64_t open = std::ranges::count_if(account->open, [&](const Entry& it) {
        return it.rank == rank && it.record.lane == call.record.lane && !it.record.call.point_to_point();
      });
      if (account->expired ? std::ranges::count(account->expired->second, rank) == 0
                           : open == kCallsInDetail || group.lanes[lane].matched + open >= call.number) {
        missing.erase(rank);
      }
    }
  }
  ledger.restore({in_group(call, group), group.members, {missing.begin(), missing.end()}});
}

}  // namespace instep::cluster
