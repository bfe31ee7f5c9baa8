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
      : state_(&segment.channel(from, to)),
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
    copy_bytes(at(written + kHeader), data.data(), first);
    copy_bytes(data_, data.data() + first, bytes - first);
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

  // Removes the frame that `peek` gave, and copies its data to `out`.
  void pop(const Frame& frame, std::byte* out) {
    // Relaxed: as in `peek`.
    const std::uint64_t read = state_->read.load(std::memory_order_relaxed);
    const std::size_t first = before_wrap(read + kHeader, frame.bytes);
    copy_bytes(out, at(read + kHeader), first);
    copy_bytes(out + first, data_, frame.bytes - first);
    // Release: pairs with `write`.
    state_->read.store(read + span_of(frame.bytes), std::memory_order_release);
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

  ChannelState* state_;
  std::byte* data_;
  std::size_t size_;
};

}  // namespace instep::collective
