// A ring of frames from one rank to another, with one writer and one reader.
#pragma once

#include <cstring>
#include <optional>

#include "instep/collective/algorithm.hpp"

namespace instep::collective {

struct Frame {
  enum class Kind : std::uint32_t { offer, accept, data };

  Kind kind;
  std::uint32_t bytes;    // of data that follows
  std::uint64_t message;  // the sender's number for it
  journal::Call call;     // of an offer
};

class Channel {
 public:
  Channel(const Segment& segment, Rank from, Rank to)
      : segment_(&segment),
        state_(&segment.channel(from, to)),
        data_(segment.channel_data(from, to)),
        size_(segment.channel_bytes()) {}

  // Writes the frame with as much of `data` as fits in one. Returns how much that was, or nothing if the
  // ring is full.
  std::optional<std::size_t> write(Frame frame, Input data = {}) {
    // Relaxed: only this thread writes it. Acquire: the reader has finished with the space that it freed.
    const std::uint64_t written = state_->written.load(std::memory_order_relaxed);
    const std::size_t room = size_ - (written - state_->read.load(std::memory_order_acquire));
    const std::size_t bytes = std::min({data.size(), kMaxFrameBytes, size_ / 4});
    if (room < span_of(bytes)) {
      return std::nullopt;
    }
    frame.bytes = static_cast<std::uint32_t>(bytes);
    std::memcpy(at(written), &frame, sizeof(frame));
    const std::size_t first = before_wrap(written + kHeader, bytes);
    segment_->publish(at(written + kHeader), data.first(first));
    segment_->publish(data_, data.subspan(first, bytes - first));
    // Release: publishes the frame.
    state_->written.store(written + span_of(bytes), std::memory_order_release);
    return bytes;
  }

  [[nodiscard]] std::optional<Frame> peek() const {
    // Relaxed: only this thread writes it. Acquire: pairs with `write`.
    const std::uint64_t read = state_->read.load(std::memory_order_relaxed);
    if (read == state_->written.load(std::memory_order_acquire)) {
      return std::nullopt;
    }
    Frame frame{};
    std::memcpy(&frame, at(read), sizeof(frame));
    return frame;
  }

  // Removes the frame that `peek` gave, and fills `out`, which has the size of the frame's data.
  void pop(Output out = {}) {
    // Relaxed: as in `peek`.
    const std::uint64_t read = state_->read.load(std::memory_order_relaxed);
    const std::size_t first = before_wrap(read + kHeader, out.size());
    copy_bytes(out.data(), at(read + kHeader), first);
    copy_bytes(out.data() + first, data_, out.size() - first);
    // Release: pairs with `write`.
    state_->read.store(read + span_of(out.size()), std::memory_order_release);
  }

 private:
  static constexpr std::size_t kHeader = os::kCacheLine;
  static constexpr std::size_t kMaxFrameBytes = std::size_t{64} * 1024;
  static_assert(sizeof(Frame) <= kHeader);

  static std::size_t span_of(std::size_t bytes) { return kHeader + pieces_in(bytes, kHeader) * kHeader; }
  [[nodiscard]] std::byte* at(std::uint64_t position) const { return data_ + position % size_; }
  [[nodiscard]] std::size_t before_wrap(std::uint64_t position, std::size_t bytes) const {
    return std::min(bytes, size_ - position % size_);
  }

  const Segment* segment_;
  ChannelState* state_;
  std::byte* data_;
  std::size_t size_;
};

}  // namespace instep::collective
