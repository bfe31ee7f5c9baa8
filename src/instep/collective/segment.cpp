#include "instep/collective/segment.hpp"

#include <algorithm>
#include <bit>
#include <stdexcept>
#include <string>

namespace instep::collective {
namespace {

constexpr std::size_t kKiB = 1024;
constexpr std::size_t kChannelBytesPerRank = 8 * kKiB * kKiB;
constexpr std::size_t kMaxChannelBytes = kKiB * kKiB;

// Each rank gets a lane of a chunk. Lanes of this size stay in cache, and make rounds few.
constexpr std::size_t kLaneBytes = 256 * kKiB;

}  // namespace

Segment::Offsets::Offsets(int ranks) {
  const auto to_page = [](std::size_t bytes) { return (bytes + kPage - 1) / kPage * kPage; };
  const std::size_t count = index(ranks);
  channel_bytes = std::min(kMaxChannelBytes, std::bit_floor(kChannelBytesPerRank / count));
  channels = sizeof(Header) + count * sizeof(Seat);
  slots = to_page(channels + count * count * sizeof(ChannelState));
  channel_data = to_page(slots + count * kSlots * kSlotStride);
  end = channel_data + count * count * channel_bytes;
}

os::Descriptor Segment::create(int ranks, bool crowded) {
  if (ranks < 1 || ranks > kMaxRanks) {
    throw std::invalid_argument("a group in shared memory has 1 to " + std::to_string(kMaxRanks) + " ranks");
  }
  os::Descriptor memory = os::create_shared_memory("instep-group", Offsets(ranks).end);
  const os::Mapping mapping(memory);
  auto& header = mapping.at<Header>(0);
  header.version = kVersion;
  header.ranks = ranks;
  header.crowded = crowded;
  return memory;
}

Segment::Segment(const os::Descriptor& memory)
    : memory_(memory),
      ranks_(header().ranks),
      chunk_bytes_(std::min(kSlotBytes, kLaneBytes * index(ranks_))),
      bypass_cache_(!header().crowded && sharing_lines_is_slow()) {
  if (header().version != kVersion || ranks_ < 1 || Offsets(ranks_).end != memory_.size()) {
    throw std::runtime_error("this group's shared memory was made by another version of instep");
  }
  const Offsets offsets(ranks_);
  channel_bytes_ = offsets.channel_bytes;
  channels_ = offsets.channels;
  slots_ = offsets.slots;
  channel_data_ = offsets.channel_data;
}

// A receiver's channels lie together, since it polls them all.
ChannelState& Segment::channel(Rank from, Rank to) const {
  return memory_.at<ChannelState>(channels_ +
                                  (index(to) * index(ranks_) + index(from)) * sizeof(ChannelState));
}

std::byte* Segment::channel_data(Rank from, Rank to) const {
  return memory_.data() + channel_data_ + (index(to) * index(ranks_) + index(from)) * channel_bytes_;
}

void Segment::depart(Rank rank) const {
  // Release: pairs with `departed`.
  seat(rank).departed.store(true, std::memory_order_release);
  ring_all_but(journal::kAnyRank);
}

void Segment::break_group(Cause cause) const {
  Cause intact{};
  // Release: pairs with `broken`.
  header().broken.compare_exchange_strong(intact, cause, std::memory_order_release,
                                          std::memory_order_relaxed);
  ring_all_but(journal::kAnyRank);
}

}  // namespace instep::collective
