#include "instep/cluster/comparison.hpp"

namespace instep::cluster {
namespace {

constexpr std::size_t kMaxLenientStreams = 65536;

bool within_details(std::uint32_t suspect) { return suspect != 0 && suspect <= kCallsInDetail; }

}  // namespace

void Comparison::add(const std::vector<Digest>& digests) {
  for (const Digest& digest : digests) {
    Digest& total = streams_[digest.stream].total;
    total.stream = digest.stream;
    total.depth = total.present == 0 ? digest.depth : std::min(total.depth, digest.depth);
    total.parties = digest.parties;
    total.present += digest.present;
    total.sum += digest.sum;
    total.lenient_sum += digest.lenient_sum;
    total.since = std::max(total.since, digest.since);
  }
}

void Comparison::end_round(Time began) {
  has_difference_ = is_searching_ = has_backlog_ = false;
  waiting_since_.reset();
  std::erase_if(streams_, [](const auto& stream) { return stream.second.total.present == 0; });
  for (auto& [key, stream] : streams_) {
    step(stream, began);
  }
}

void Comparison::step(Stream& stream, Time began) {
  const Digest total = std::exchange(stream.total, {});
  const std::uint32_t depth = total.present == total.parties ? total.depth : 0;
  const std::uint32_t compared = stream.next.compare;
  stream.shown = within_details(stream.suspect);
  stream.next = {.stream = total.stream};
  if (depth < std::max(compared, stream.suspect)) {
    stream.suspect = 0;  // a host has stopped following the group
  } else if (compared != 0 && (lenient_.contains(total.stream) ? total.lenient_sum : total.sum) != 0) {
    stream.suspect = compared;
  } else {
    stream.next.settle = compared;
    stream.suspect -= std::min(stream.suspect, compared);
  }
  if (stream.suspect == 0) {
    stream.next.compare = depth - stream.next.settle;
  } else if (within_details(stream.suspect)) {
    has_difference_ = true;
  } else {
    stream.next.compare = stream.suspect / 2;
    is_searching_ = true;
  }
  has_backlog_ |= depth != 0 && !stream.shown;
  if (depth == 0 && total.since && began - *total.since >= kStandstill) {
    waiting_since_ = std::max(waiting_since_, total.since);
  }
}

std::vector<Advance> Comparison::advances_for(const std::vector<Digest>& digests) const {
  std::vector<Advance> advances;
  for (const Digest& digest : digests) {
    const auto found = streams_.find(digest.stream);
    if (found != streams_.end() && (found->second.next.settle != 0 || found->second.next.compare != 0)) {
      advances.push_back(found->second.next);
    }
  }
  return advances;
}

void Comparison::pardon() {
  has_difference_ = false;
  for (auto& [key, stream] : streams_) {
    if (stream.shown && stream.suspect != 0) {
      stream.next.settle = std::exchange(stream.suspect, 0);
      if (lenient_.size() < kMaxLenientStreams) {
        lenient_.insert(key);
      }
    }
    has_difference_ |= within_details(stream.suspect);
  }
}

}  // namespace instep::cluster
