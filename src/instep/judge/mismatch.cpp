// Ranks that made different calls under one number, or a message too large for its recv.

#include "instep/judge/hints.hpp"

namespace instep::judge {
namespace {

bool differ(const Entry& first, const Entry& second) {
  return compare(first.record.call, second.record.call) == journal::Agreement::mismatch;
}

std::vector<Camp> camps_at(const Group::Lane& lane, std::size_t depth) {
  std::vector<Camp> camps;
  for (const std::deque<Entry>& queue : lane.open) {
    if (depth < queue.size()) {
      const auto like =
          std::ranges::find_if(camps, [&](const Camp& camp) { return !differ(*camp.entry, queue[depth]); });
      (like == camps.end() ? camps.emplace_back(Camp{&queue[depth]}) : *like)
          .ranks.push_back(queue[depth].rank);
    }
  }
  return camps;
}

// The first open call in which two ranks differ. If all have made the first, it is open because of that.
std::optional<std::size_t> depth_of_difference(const Group::Lane& lane) {
  if (lane.arrived == lane.open.size()) {
    return 0;
  }
  std::optional<std::size_t> first;
  const auto& longest =
      *std::ranges::max_element(lane.open, {}, [](const auto& queue) { return queue.size(); });
  for (const std::deque<Entry>& queue : lane.open) {
    for (std::size_t depth = 0;
         &queue != &longest && depth < std::min(queue.size(), first.value_or(queue.size())); ++depth) {
      first = differ(queue[depth], longest[depth]) ? depth : first;
    }
  }
  return first;
}

std::optional<Finding> in_lane(const Scene& scene, const Group& group, const Group::Lane& lane) {
  const std::optional<std::size_t> depth = depth_of_difference(lane);
  if (!depth) {
    return std::nullopt;
  }
  const std::vector<Camp> camps = camps_at(lane, *depth);
  std::vector<Rank> arrived;
  std::vector<RankLine> lines;
  std::vector<Time> times;
  for (const std::deque<Entry>& queue : lane.open) {
    if (*depth < queue.size()) {
      arrived.push_back(queue[*depth].rank);
      lines.push_back(scene.line_of(queue[*depth], group.members));
      if (camps.size() == 1 || differ(queue[*depth], *std::ranges::min(camps, {}, [](const Camp& camp) {
                                                        return camp.entry->seen;
                                                      }).entry)) {
        times.push_back(queue[*depth].seen);
      }
    }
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
  return Finding{verdict, (camps.size() == 1 ? std::ranges::max(times) : std::ranges::min(times)) + kGrace};
}

std::optional<Finding> in_mailbox(const Scene& scene, const Group& group, const Group::Mailbox& mailbox) {
  for (const auto& [sender, sends] : mailbox.sends) {
    const Entry& send = sends.front();
    const Entry* recv = Group::next_receive(mailbox, sender);
    if (recv != nullptr && recv->source == sender && differ(send, *recv)) {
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

std::optional<Finding> find_mismatch(const Scene& scene) {
  std::optional<Finding> earliest;
  const auto consider = [&](std::optional<Finding> finding) {
    if (finding && (!earliest || finding->ripe_at < earliest->ripe_at)) {
      earliest = std::move(finding);
    }
  };
  for (const auto& [id, group] : scene.ledger.groups()) {
    for (const Group::Lane& lane : group.lanes) {
      consider(lane.arrived < 2 ? std::nullopt : in_lane(scene, group, lane));
    }
    for (const auto& [key, mailbox] : group.mailboxes) {
      consider(in_mailbox(scene, group, mailbox));
    }
  }
  return earliest;
}

}  // namespace instep::judge
