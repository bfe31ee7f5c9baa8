// The details that a host gives when it is asked. Their size does not depend on how many calls are open.

#include "instep/cluster/witness.hpp"

namespace instep::cluster {
namespace {

using judge::Entry;
using judge::Group;

// A group with more, under thousands of tags, would not fit in a letter.
constexpr std::size_t kMaxEntries = 16384;
constexpr std::size_t kMaxGroupsMade = 256;
constexpr std::size_t kMaxTracebackBytes = 16384;

// Every party's calls are cut at one depth, so none seems to lack a call that another has made. The last
// that is given stands in for the rest: whoever has missed it has missed them.
class Excerpt {
 public:
  explicit Excerpt(GroupAccount& account) : account_(account) {}

  void add(const std::deque<Entry>& queue) {
    std::map<Rank, std::pair<std::uint32_t, std::size_t>> by_source;  // the count, and where the last is
    for (const Entry& entry : queue) {
      auto& [count, last] = by_source[entry.source];
      if (++count <= kCallsInDetail) {
        last = account_.open.size();
        account_.open.push_back(entry);
        continue;
      }
      Entry& stand_in = account_.open[last];
      stand_in.record.blocking |= entry.record.blocking;
      stand_in.future_taken |= entry.future_taken;
      stand_in.failed = stand_in.failed ? stand_in.failed : entry.failed;
      for (auto& [rank, wait] : account_.waits) {
        if (rank == entry.rank && wait.record.subject == entry.serial) {
          wait.record.subject = stand_in.serial;
        }
      }
      cut = true;
    }
  }

  bool cut = false;

 private:
  GroupAccount& account_;
};

std::vector<Entry> entries_of(const std::map<Rank, Entry>& by_rank) {
  std::vector<Entry> entries;
  std::ranges::transform(by_rank, std::back_inserter(entries), [](const auto& it) { return it.second; });
  return entries;
}

GroupAccount account_of(const judge::Ledger& ledger, const Group& group, Span here, bool& cut) {
  GroupAccount account{.key = group.key,
                       .name = group.name,
                       .members = strides_of(group.members),
                       .timeout = group.timeout,
                       .followed = group.followed,
                       .lost = entries_of(group.lost),
                       .unfinished = entries_of(group.unfinished),
                       .broken = entries_of(group.broken),
                       .closed = {group.closed.begin(), group.closed.end()}};
  std::ranges::transform(group.lanes, std::back_inserter(account.matched), &Group::Lane::matched);
  for (Rank rank = here.first; rank < here.end(); ++rank) {
    for (const auto& [thread, wait] : ledger.rank(rank).waits) {
      if (wait.record.group == group.id) {
        account.waits.emplace_back(rank, wait);
      }
    }
  }
  Excerpt excerpt(account);
  for (Rank rank = here.first; rank < here.end(); ++rank) {
    if (const auto place = group.places.find(rank); place != group.places.end()) {
      std::ranges::for_each(group.lanes, [&](const Group::Lane& it) { excerpt.add(it.open[place->second]); });
    }
  }
  for (const auto& [address, mailbox] : group.mailboxes) {
    excerpt.add(mailbox.receives);
    std::ranges::for_each(mailbox.sends, [&](const auto& sends) { excerpt.add(sends.second); });
  }
  cut |= excerpt.cut;
  if (account.open.size() > kMaxEntries) {
    account.open.clear();
    account.followed = false;
  }
  if (const auto& expiry = ledger.expiry(); expiry && expiry->entry.record.group == group.id) {
    account.expired.emplace(expiry->entry, expiry->missing);
    if (!expiry->entry.record.call.point_to_point()) {
      std::erase_if(account.expired->second, [&](Rank rank) { return !here.contains(rank); });
    }
  }
  return account;
}

RankAccount account_of(const judge::Ledger::RankState& state, const judge::RankFacts* facts) {
  const auto made = std::span(state.groups_made).first(std::min(state.groups_made.size(), kMaxGroupsMade));
  RankAccount account{.facts = facts == nullptr ? std::nullopt : std::optional(*facts),
                      .joined = state.joined,
                      .wait_failed = state.wait_failed,
                      .backward_passes = state.backward_passes,
                      .groups_made = {made.begin(), made.end()}};
  if (account.facts && account.facts->raised) {
    std::string& traceback = account.facts->raised->traceback;
    traceback.erase(0, traceback.size() - std::min(traceback.size(), kMaxTracebackBytes));
  }
  return account;
}

}  // namespace

Testimony testify(const judge::Ledger& ledger, Span here, std::span<const judge::RankFacts* const> facts) {
  Testimony testimony{.last_relief = ledger.last_relief()};
  for (Rank rank = here.first; rank < here.end(); ++rank) {
    testimony.ranks.push_back(account_of(ledger.rank(rank), facts[rank - here.first]));
  }
  // The default group has the lowest id.
  for (const auto& [id, group] : ledger.groups()) {
    testimony.groups.push_back(account_of(ledger, group, here, testimony.cut));
  }
  return testimony;
}

}  // namespace instep::cluster
