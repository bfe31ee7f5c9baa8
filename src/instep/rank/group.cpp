#include "instep/rank/group.hpp"

#include <algorithm>
#include <limits>

namespace instep::rank {
namespace {

using collective::Reason;
using journal::Rank;

std::string list_of(const std::vector<Rank>& ranks) {
  std::string text;
  for (const Rank rank : ranks) {
    text += (text.empty() ? "" : ", ") + std::to_string(rank);
  }
  return text;
}

// Programs and their tests match on the words that Gloo uses for these three cases.
std::string monitored_barrier_text(Rank rank, const collective::Failure& failure) {
  if (rank != 0) {
    return "Rank " + std::to_string(rank) +
           " successfully reached monitoredBarrier, but received errors while waiting for send/recv from "
           "rank 0";
  }
  std::string text =
      failure.cause.reason == Reason::timed_out ? "Rank 0 timed out in monitoredBarrier. " : "";
  if (!failure.missing.empty()) {
    text += (failure.missing.size() == 1 ? "Rank " : "Ranks ") + list_of(failure.missing) +
            " failed to pass monitoredBarrier";
  }
  return text;
}

}  // namespace

journal::Serial Group::record(journal::Record record) const {
  record.group = id;
  record.thread = journal::this_thread_id();
  return writer.append(record);
}

std::vector<Rank> Group::local_members() const {
  std::vector<Rank> places;
  for (Rank place = 0; place < size(); ++place) {
    if (host_of(place) == host_of(rank)) {
      places.push_back(place);
    }
  }
  return places;
}

Rank Group::local_place() const {
  const std::vector<Rank> places = local_members();
  return static_cast<Rank>(std::ranges::find(places, rank) - places.begin());
}

std::string Group::explain(const journal::Call& call, const collective::Failure& failure) const {
  const auto global = [&](Rank member) { return member >= 0 && member < size() ? members[member] : member; };
  const Rank other = failure.cause.rank;
  const std::string who = "rank " + std::to_string(global(other));
  std::vector<Rank> missing(failure.missing.size());
  std::ranges::transform(failure.missing, missing.begin(), global);

  std::string text = kEchoPrefix + describe(call, global(call.root)) + " failed: ";
  switch (failure.cause.reason) {
    case Reason::mismatch:
      text += other == journal::kAnyRank || other == rank ? "the ranks' calls do not match"
                                                          : "it does not match the call of " + who;
      break;
    case Reason::departed:
      text += (other == journal::kAnyRank ? "every other rank" : who) + " has closed its end of the group";
      break;
    case Reason::timed_out:
      text += (other == rank ? "this rank" : who) + " passed its timeout while waiting";
      text += missing.empty() ? "" : " for rank " + list_of(missing);
      break;
    case Reason::no_memory:
      text += who + " has no memory for the result";
      break;
    case Reason::cut_off:
      text += (other == rank ? "this rank" : who) + " has lost its connection to another host";
      break;
    case Reason::closed:
      text += "the group was destroyed";
      break;
    case Reason::verdict:
    case Reason::none:
      text += "the group has ended in a verdict";
      break;
  }
  return call.op == journal::Op::monitored_barrier ? text + ". " + monitored_barrier_text(rank, failure)
                                                   : text;
}

std::uint32_t recorded_timeout(std::chrono::milliseconds timeout) {
  constexpr std::int64_t kLongest = std::numeric_limits<std::uint32_t>::max();
  return timeout == std::chrono::milliseconds::max()
             ? 0
             : static_cast<std::uint32_t>(std::clamp<std::int64_t>(timeout.count(), 1, kLongest));
}

void Waiting::before_sleep() {
  if (std::exchange(recorded_, true)) {
    return;
  }
  timed_.emplace(group_.writer.meter(), journal::Awaited::peers);
  group_.record({.kind = kind_,
                 .site = group_.sites.here().site,
                 .subject = subject_,
                 .timeout_ms = recorded_timeout(timeout_)});
}

Waiting::~Waiting() {
  if (recorded_) {
    group_.record({.kind = journal::Record::Kind::wait_ended});
  }
}

}  // namespace instep::rank
