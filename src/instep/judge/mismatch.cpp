// Ranks that made different calls under one number, or a message too large for its recv.

#include "instep/judge/hints.hpp"

namespace instep::judge {
namespace {

bool differ(const Entry& first, const Entry& second) {
  return compare(first.record.call, second.record.call) == journal::Agreement::mismatch;
}

bool counts(const Entry& entry, Among among) { return among == Among::all || !entry.after_failure; }

// The ranks' calls of the first open number in which two differ. If all have made the first, it is open
// because of that.
std::vector<const Entry*> first_difference(const Group::Lane& lane, Among among) {
  std::vector<const Entry*> calls;
  for (std::size_t depth = 0;; ++depth) {
    calls.clear();
    for (const std::deque<Entry>& queue : lane.open) {
      if (depth < queue.size() && counts(queue[depth], among)) {
        calls.push_back(&queue[depth]);
      }
    }
    if (calls.size() < 2) {
      return {};
    }
    if ((depth == 0 && calls.size() == lane.open.size()) ||
        std::ranges::any_of(calls, [&](const Entry* call) { return differ(*calls[0], *call); })) {
      return calls;
    }
  }
}

// In the order in which they formed.
std::vector<Camp> camps_of(std::vector<const Entry*> calls) {
  std::ranges::stable_sort(calls, {}, &Entry::seen);
  std::vector<Camp> camps;
  for (const Entry* call : calls) {
    const auto like =
        std::ranges::find_if(camps, [&](const Camp& camp) { return !differ(*camp.entry, *call); });
    (like == camps.end() ? camps.emplace_back(Camp{call}) : *like).ranks.push_back(call->rank);
  }
  for (Camp& camp : camps) {
    std::ranges::sort(camp.ranks);
  }
  return camps;
}

std::optional<Finding> in_lane(const Scene& scene, const Group& group, const Group::Lane& lane, Among among) {
  const std::vector<const Entry*> calls = first_difference(lane, among);
  if (calls.empty()) {
    return std::nullopt;
  }
  const std::vector<Camp> camps = camps_of(calls);
  std::vector<Rank> arrived;
  std::vector<RankLine> lines;
  for (const Entry* call : calls) {
    arrived.push_back(call->rank);
    lines.push_back(scene.line_of(*call, group.members));
  }
  std::ranges::sort(arrived);
  std::vector<std::vector<Rank>> sides;
  std::ranges::transform(camps, std::back_inserter(sides), &Camp::ranks);
  const std::string where =
      " (" + scene.name(group) + ", call " + std::to_string(camps[0].entry->number) + ")";
  Verdict verdict{.kind = Kind::mismatch,
                  .culprits = minority_of(sides, group.members.size() - arrived.size()),
                  .summary = name_ranks(arrived) + " are in different collectives" + where,
                  .hint = hint_for_mismatch(scene, camps),
                  .ranks = scene.lines(lines)};
  if (camps.size() == 1) {
    verdict.summary = name_ranks(arrived) + " disagree on the splits of an all_to_all" + where;
    verdict.hint = "What each rank sends to a peer must be the size that the peer expects from it.";
  }
  const Entry* proof = camps.size() == 1 ? std::ranges::max(calls, {}, &Entry::seen) : camps[1].entry;
  return Finding{verdict, proof->seen + kGrace};
}

std::optional<Finding> in_mailbox(const Scene& scene, const Group& group, const Group::Mailbox& mailbox,
                                  Among among) {
  for (const auto& [sender, sends] : mailbox.sends) {
    const Entry& send = sends.front();
    const Entry* recv = Group::next_receive(mailbox, sender);
    if (recv != nullptr && recv->source == sender && differ(send, *recv) && counts(send, among) &&
        counts(*recv, among)) {
      return Finding{
          {.kind = Kind::mismatch,
           .summary = name_ranks({send.rank}) + " sends more than " + name_ranks({recv->rank}) +
                      " has room for (" + scene.name(group) + ")",
           .hint = "The tensor of a recv must be at least as large as the one that is sent.",
           .ranks = scene.lines({scene.line_of(send, group.members), scene.line_of(*recv, group.members)})},
          std::max(send.seen, recv->seen) + kGrace};
    }
  }
  return std::nullopt;
}

}  // namespace

std::optional<Finding> find_mismatch(const Scene& scene, Among among) {
  std::optional<Finding> earliest;
  const auto consider = [&](std::optional<Finding> finding) {
    if (finding && (!earliest || finding->ripe_at < earliest->ripe_at)) {
      earliest = std::move(finding);
    }
  };
  for (const auto& [id, group] : scene.ledger.groups()) {
    for (const Group::Lane& lane : group.lanes) {
      consider(lane.arrived < 2 ? std::nullopt : in_lane(scene, group, lane, among));
    }
    for (const auto& [key, mailbox] : group.mailboxes) {
      consider(in_mailbox(scene, group, mailbox, among));
    }
  }
  return earliest;
}

}  // namespace instep::judge
