// The layout of one group's shared memory.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>

#include "instep/collective/failure.hpp"
#include "instep/collective/streaming.hpp"
#include "instep/journal/call.hpp"
#include "instep/os/bell.hpp"
#include "instep/os/shared_memory.hpp"

namespace instep::collective {

inline constexpr int kMaxRanks = 256;

// A rank stages this many rounds beyond the one that it is waiting for.
inline constexpr std::uint32_t kLead = 1;
// A peer that has published round r has read round r - kLead - 1, so this many slots need no receipts.
inline constexpr std::uint32_t kSlots = 2 * kLead + 2;
inline constexpr std::size_t kSlotBytes = std::size_t{1} << 20U;

// What one rank publishes in one round. Its data follows it in memory.
struct alignas(os::kCacheLine) Slot {
  std::atomic<std::uint32_t> stamp;  // the round's number plus one, written last
  std::uint32_t rounds;              // in a call's first round: how many this rank needs
  journal::Call call;                // likewise
  std::byte tiny[32];

  // A tiny payload shares the stamp's cache line, so that it costs no second transfer between cores.
  std::byte* data(std::size_t bytes) { return bytes <= sizeof(tiny) ? tiny : data(); }
  std::byte* data() { return reinterpret_cast<std::byte*>(this + 1); }
};
static_assert(sizeof(Slot) == os::kCacheLine);

// The positions in a ring of bytes from one rank to another. Each has one writer.
struct ChannelState {
  alignas(os::kCacheLine) std::atomic<std::uint64_t> written;
  alignas(os::kCacheLine) std::atomic<std::uint64_t> read;
};

class Segment {
 public:
  // `crowded` says that there are more ranks than cores, so that a reader often has the writer's cache.
  static os::Descriptor create(int ranks, bool crowded);
  explicit Segment(const os::Descriptor& memory);

  [[nodiscard]] int ranks() const { return ranks_; }
  // How much one rank stages in one round.
  [[nodiscard]] std::size_t chunk_bytes() const { return chunk_bytes_; }
  [[nodiscard]] std::size_t channel_bytes() const { return channel_bytes_; }

  // Copies into this segment, for peers that will only read it. `to` is the start of a cache line, or tiny.
  void publish(std::byte* to, std::span<const std::byte> data) const {
    constexpr std::size_t kStreamingBytes = 4096;
    if (bypass_cache_ && data.size() >= kStreamingBytes) {
      copy_past_cache(to, data);
    } else {
      std::ranges::copy(data, to);
    }
  }

  [[nodiscard]] os::Bell& bell(Rank rank) const { return seat(rank).bell; }
  [[nodiscard]] Slot& slot(Rank rank, std::uint32_t round) const {
    return memory_.at<Slot>(slots_ + (index(rank) * kSlots + round % kSlots) * kSlotStride);
  }
  [[nodiscard]] ChannelState& channel(Rank from, Rank to) const;
  [[nodiscard]] std::byte* channel_data(Rank from, Rank to) const;

  // The rank will publish nothing more. What it has published stays valid.
  void depart(Rank rank) const;
  [[nodiscard]] bool departed(Rank rank) const {
    // Acquire: whoever sees the flag must also see all that the rank had published.
    return seat(rank).departed.load(std::memory_order_acquire);
  }

  // Fails every call that waits in the group, now and later. The first cause stays.
  void break_group(Cause cause) const;
  [[nodiscard]] Cause broken() const {
    // Acquire: as in `departed`.
    return header().broken.load(std::memory_order_acquire);
  }

  // Why a call that needs a departed rank fails. A rank often leaves because the group broke, which came
  // first.
  [[nodiscard]] Cause departure_of(Rank rank) const {
    const Cause first = broken();
    return first ? first : Cause{Reason::departed, rank};
  }

  void ring_all_but(Rank rank) const {
    os::full_fence();
    for (Rank peer = 0; peer < ranks_; ++peer) {
      if (peer != rank) {
        bell(peer).ring_after_fence();
      }
    }
  }

 private:
  static constexpr std::uint32_t kVersion = 1;
  static constexpr std::size_t kPage = 4096;
  // The odd size keeps the slots' first lines out of one cache set.
  static constexpr std::size_t kSlotStride = kSlotBytes + kPage + 2 * os::kCacheLine;

  struct alignas(2 * os::kCacheLine) Header {
    std::uint32_t version;
    std::int32_t ranks;
    bool crowded;
    std::atomic<Cause> broken;
  };
  struct alignas(2 * os::kCacheLine) Seat {
    os::Bell bell;
    std::atomic<bool> departed;
  };
  struct Offsets {
    explicit Offsets(int ranks);
    std::size_t channel_bytes, channels, slots, channel_data, end;
  };
  static_assert(std::atomic<Cause>::is_always_lock_free);

  static std::size_t index(Rank rank) { return static_cast<std::size_t>(rank); }
  [[nodiscard]] Header& header() const { return memory_.at<Header>(0); }
  [[nodiscard]] Seat& seat(Rank rank) const {
    return memory_.at<Seat>(sizeof(Header) + index(rank) * sizeof(Seat));
  }

  os::Mapping memory_;
  int ranks_ = 0;
  std::size_t chunk_bytes_ = 0;
  bool bypass_cache_ = false;
  std::size_t channel_bytes_ = 0;
  std::size_t channels_ = 0;
  std::size_t slots_ = 0;
  std::size_t channel_data_ = 0;
};

}  // namespace instep::collective
