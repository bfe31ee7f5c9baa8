#include "instep/judge/ledger.hpp"

#include <numeric>

namespace instep::judge {

using journal::Agreement;
using journal::kAnyRank;
using journal::Op;
using Kind = journal::Record::Kind;

namespace {

bool is_incident(Kind kind) {
  return kind == Kind::wait_failed || kind == Kind::timed_out || kind == Kind::withdrawn ||
         kind == Kind::device_error || kind == Kind::device_timed_out || kind == Kind::closed;
}

// The newest are the likeliest.
Entry* find_open(Group& group, Rank rank, Serial serial) {
  for (Group::Lane& lane : group.lanes) {
    std::deque<Entry>& queue = lane.open[group.places.at(rank)];
    if (const auto found = std::ranges::find(queue.rbegin(), queue.rend(), serial, &Entry::serial);
        found != queue.rend()) {
      return &*found;
    }
  }
  Entry* message = nullptr;
  Group::each_message(group, [&](Entry& entry) {
    message = entry.rank == rank && entry.serial == serial ? &entry : message;
  });
  return message;
}

}  // namespace

const Entry* Group::next_receive(const Mailbox& mailbox, Rank sender) {
  const auto found = std::ranges::find_if(
      mailbox.receives, [&](const Entry& recv) { return recv.source == sender || recv.source == kAnyRank; });
  return found == mailbox.receives.end() ? nullptr : &*found;
}

Group::Address Group::address_of(const Entry& message) const {
  const journal::Call& call = message.record.call;
  return {call.op == Op::send ? call.root : places.at(message.rank), call.parts};
}

std::vector<Rank> Group::peers_of(const Entry& message) const {
  if (message.source != kAnyRank) {
    return {members[message.source]};
  }
  std::vector<Rank> peers = members;
  std::erase(peers, message.rank);
  return peers;
}

std::vector<Rank> Group::missing_for(const Entry& entry) const {
  const journal::Call& call = entry.record.call;
  std::vector<Rank> missing;
  if (!call.point_to_point()) {
    const Lane& lane = lanes[static_cast<std::size_t>(entry.record.lane)];
    for (std::size_t place = 0; place < members.size(); ++place) {
      if (lane.matched + lane.open[place].size() < entry.number) {
        missing.push_back(members[place]);
      }
    }
    return missing;
  }
  // Which send a recv from any rank meets is the transport's choice, so every candidate counts as met.
  const Rank self = places.at(entry.rank);
  const Mailbox& mailbox = mailboxes.at(address_of(entry));
  if (call.op == Op::send) {
    return next_receive(mailbox, self) != nullptr ? missing : peers_of(entry);
  }
  if (entry.source != kAnyRank) {
    return mailbox.sends.contains(entry.source) ? missing : peers_of(entry);
  }
  // Gloo names a source only in the wait, so earlier receives may have taken sends that are still here.
  std::ptrdiff_t spare = 0;
  for (const auto& [sender, queue] : mailbox.sends) {
    spare += std::ssize(queue);
  }
  for (auto recv = mailbox.receives.begin(); spare > 0 && recv->serial != entry.serial; ++recv) {
    spare -= recv->record.call.root == kAnyRank ? 1 : 0;
  }
  return spare == 0 ? peers_of(entry) : missing;
}

Ledger::Ledger(int size, GroupId default_group, std::optional<Duration> timeout)
    : ranks_(size), default_group_(default_group) {
  std::vector<Rank> everyone(size);
  std::iota(everyone.begin(), everyone.end(), 0);
  add_group(default_group, "", std::move(everyone), timeout);
}

void Ledger::add_group(GroupId id, std::string name, std::vector<Rank> members,
                       std::optional<Duration> timeout, std::uint64_t key) {
  Group& group = groups_[id] = {
      .id = id, .key = key, .name = std::move(name), .members = std::move(members), .timeout = timeout};
  for (Rank place = 0; place < std::ssize(group.members); ++place) {
    group.places[group.members[place]] = place;
  }
  for (Group::Lane& lane : group.lanes) {
    lane.open.resize(group.members.size());
  }
}

void Ledger::note_new_group(Rank rank, const std::vector<Rank>& members) {
  constexpr std::size_t kRemembered = 4096;
  if (auto& made = ranks_.at(rank).groups_made; made.size() < kRemembered) {
    made.push_back(std::accumulate(members.begin(), members.end(), std::uint64_t{0}, journal::digest));
  }
}

void Ledger::apply(Rank rank, Serial serial, const journal::Record& record, Time now) {
  RankState& state = ranks_.at(rank);
  if (record.kind == Kind::wait_ended) {
    state.waits.erase(record.thread);
    return;
  }
  const auto found = groups_.find(record.group);
  if (found == groups_.end() || !found->second.places.contains(rank) || record.lane > journal::Lane::device) {
    return;
  }
  Group& group = found->second;
  incidents_ += is_incident(record.kind) ? 1 : 0;
  switch (record.kind) {
    case Kind::call:
      state.backward_passes = std::max(state.backward_passes, record.backward_passes);
      if (group.followed) {
        Entry entry{.rank = rank,
                    .serial = serial,
                    .record = record,
                    .seen = now,
                    .after_failure = state.wait_failed};
        entry.record.backward_passes = state.backward_passes;
        entry.source = record.call.point_to_point() ? record.call.root : kAnyRank;
        restore(entry);
      }
      // Ranks on other hosts never show their calls here, and nobody may be made to wait for that.
      if (state.open_calls >= kMaxOpenCalls / 2 &&
          std::ranges::any_of(group.members, [&](Rank member) { return !ranks_[member].joined; })) {
        stop_following(group);
      }
      break;
    case Kind::wait_began:
    case Kind::drain_began:
      state.waits[record.thread] = {record, now};
      break;
    case Kind::unfinished:
      group.unfinished[rank] = {rank, record.subject, record, now};
      break;
    case Kind::caught_up:
      group.unfinished.erase(rank);
      break;
    case Kind::device_error:
    case Kind::device_timed_out:
      group.broken.try_emplace(rank, Entry{rank, record.subject, record, now});
      break;
    case Kind::withdrawn:
      stop_following(group);
      break;
    case Kind::closed:
      close(group, rank, record, now);
      break;
    default:
      state.wait_failed |= record.kind == Kind::wait_failed;
      amend(group, rank, record);
  }
}

void Ledger::restore(const Entry& entry) {
  Group& group = groups_.at(entry.record.group);
  entry.record.call.point_to_point() ? add_message(group, entry) : add_collective(group, entry);
}

bool Ledger::agree(const Entry& first, const Entry& second) {
  const Agreement agreement = compare(first.record.call, second.record.call);
  if (agreement == Agreement::other_dtype &&
      warned_lines_.emplace(first.record.call.op, first.record.site.line).second) {
    warnings_.emplace_back(first, second);
  }
  return agreement != Agreement::mismatch;
}

void Ledger::add_collective(Group& group, Entry entry) {
  Group::Lane& lane = group.lanes[static_cast<std::size_t>(entry.record.lane)];
  std::deque<Entry>& queue = lane.open[group.places.at(entry.rank)];
  entry.number = lane.matched + queue.size() + 1;
  queue.push_back(entry);
  ++ranks_[entry.rank].open_calls;
  if (queue.size() > 1 || ++lane.arrived < lane.open.size()) {
    return;
  }
  // Calls that do not match stay open for good, as the judge's evidence.
  const Entry& first = lane.open[0].front();
  std::uint64_t balance = 0;
  for (const std::deque<Entry>& other : lane.open) {
    balance += other.front().record.call.parts;
    if (other.front().record.call != first.record.call && !agree(first, other.front())) {
      return;
    }
  }
  if (first.record.call.op == Op::all_to_all && balance != 0) {
    return;
  }
  ++lane.matched;
  for (std::deque<Entry>& other : lane.open) {
    retire_collective(lane, other, entry.seen);
  }
}

void Ledger::retire_collective(Group::Lane& lane, std::deque<Entry>& queue, Time now) {
  RankState& state = ranks_[queue.front().rank];
  --state.open_calls;
  state.wait_failed &= !queue.front().after_failure;
  note_match(queue.front().seen, now);
  queue.pop_front();
  lane.arrived -= queue.empty() ? 1 : 0;
}

void Ledger::settle(GroupId id, journal::Lane lane, std::size_t count, Time now) {
  Group::Lane& calls = groups_.at(id).lanes[static_cast<std::size_t>(lane)];
  calls.matched += count;
  for (std::deque<Entry>& queue : calls.open) {
    for (std::size_t left = std::min(count, queue.size()); left != 0; --left) {
      retire_collective(calls, queue, now);
    }
  }
}

void Ledger::settle(GroupId id, Group::Address address, Rank sender, std::size_t count, Time now) {
  Group& group = groups_.at(id);
  const auto mailbox = group.mailboxes.find(address);
  if (mailbox == group.mailboxes.end()) {
    return;
  }
  for (std::deque<Entry>* queue : {&mailbox->second.sends[sender], &mailbox->second.receives}) {
    std::size_t left = count;
    std::erase_if(*queue, [&](const Entry& side) {
      if (left == 0 || (side.record.call.op == Op::recv && side.source != sender)) {
        return false;
      }
      --left;
      note_match(side.seen, now);
      retire_message(group, side);
      return true;
    });
  }
  tidy_messages(group, address);
}

void Ledger::note_match(Time first_call, Time last_call) {
  if (last_call - first_call >= std::chrono::seconds(1)) {
    last_relief_ = std::max(last_relief_, last_call);
  }
}

void Ledger::add_message(Group& group, const Entry& entry) {
  const journal::Call& call = entry.record.call;
  const bool send = call.op == Op::send;
  if (call.root >= std::ssize(group.members) || call.root < (send ? 0 : kAnyRank)) {
    return;
  }
  const Rank self = group.places.at(entry.rank);
  const Group::Address address = group.address_of(entry);
  Group::Mailbox& mailbox = group.mailboxes[address];
  (send ? mailbox.sends[self] : mailbox.receives).push_back(entry);
  ++ranks_[entry.rank].open_calls;
  pair_messages(group, address);
}

void Ledger::pair_messages(Group& group, Group::Address address) {
  Group::Mailbox& mailbox = group.mailboxes.at(address);
  for (auto& [sender, sends] : mailbox.sends) {
    while (!sends.empty()) {
      const Entry* recv = Group::next_receive(mailbox, sender);
      if (recv == nullptr || recv->source == kAnyRank || !agree(sends.front(), *recv)) {
        break;
      }
      note_match(std::min(recv->seen, sends.front().seen), std::max(recv->seen, sends.front().seen));
      for (const Entry& side : {*recv, sends.front()}) {
        retire_message(group, side);
      }
      mailbox.receives.erase(std::ranges::find(mailbox.receives, recv->serial, &Entry::serial));
      sends.pop_front();
    }
  }
  tidy_messages(group, address);
}

void Ledger::retire_message(Group& group, const Entry& side) {
  --ranks_[side.rank].open_calls;
  group.paired.push_back(side);
  if (side.failed) {
    group.lost.try_emplace(side.rank, side);
  }
}

void Ledger::tidy_messages(Group& group, Group::Address address) {
  Group::Mailbox& mailbox = group.mailboxes.at(address);
  constexpr std::size_t kRemembered = 64;
  while (group.paired.size() > kRemembered) {
    group.paired.pop_front();
  }
  std::erase_if(mailbox.sends, [](const auto& sends) { return sends.second.empty(); });
  if (mailbox.sends.empty() && mailbox.receives.empty()) {
    group.mailboxes.erase(address);
  }
}

void Ledger::amend(Group& group, Rank rank, const journal::Record& record) {
  const auto is_subject = [&](const Entry& entry) {
    return entry.rank == rank && entry.serial == record.subject;
  };
  Entry* subject = find_open(group, rank, record.subject);
  if (record.kind == Kind::timed_out) {
    if (subject != nullptr && !expiry_) {
      expiry_ = {*subject, group.members, group.missing_for(*subject)};
    }
    stop_following(group);
  } else if (subject != nullptr && record.kind == Kind::future_taken) {
    subject->future_taken = true;
  } else if (subject != nullptr && record.kind == Kind::wait_failed) {
    subject->failed = record.site;
  } else if (record.kind == Kind::wait_failed) {
    if (const auto paired = std::ranges::find_if(group.paired, is_subject); paired != group.paired.end()) {
      paired->failed = record.site;
      group.lost.try_emplace(rank, *paired);
    }
  } else if (subject != nullptr && record.kind == Kind::received && subject->record.call.op == Op::recv &&
             record.call.root >= 0 && record.call.root < std::ssize(group.members)) {
    subject->source = record.call.root;
    pair_messages(group, group.address_of(*subject));
  }
}

void Ledger::close(Group& group, Rank rank, const journal::Record& record, Time now) {
  if (!group.closed.try_emplace(rank, Closing{record, now}).second ||
      group.closed.size() < group.members.size() || group.id == default_group_) {
    return;
  }
  bool open_calls = !group.lost.empty();
  Group::each_entry(group, [&](const Entry&) { open_calls = true; });
  if (open_calls) {
    destroyed_.emplace_back(group.id, now);
  } else {
    groups_.erase(GroupId{group.id});
  }
  for (; !destroyed_.empty() && now - destroyed_.front().second >= kEvidenceKept; destroyed_.pop_front()) {
    if (auto old = groups_.extract(destroyed_.front().first)) {
      stop_following(old.mapped());
    }
  }
}

void Ledger::stop_following(Group& group) {
  Group::each_entry(group, [&](const Entry& entry) { --ranks_[entry.rank].open_calls; });
  for (Group::Lane& lane : group.lanes) {
    lane = {.open = std::vector<std::deque<Entry>>(group.members.size())};
  }
  group.mailboxes.clear();
  group.paired.clear();
  group.lost.clear();
  group.followed = false;
}

}  // namespace instep::judge
