// The streams of the pretend GPU. One that has waited for an event counts as the default one from then on.
// The others never wait.
#pragma once

#include "streams.hpp"

namespace nccl_like {

class GpuStreams final : public Streams<c10::kPrivateUse1> {
 public:
  static c10::Device current_device() { return {c10::kPrivateUse1, device_}; }
  static Kernels on_current_stream() { return held_by(stream_); }

  c10::DeviceIndex deviceCount() const noexcept override { return 4; }
  c10::Device getDevice() const override { return current_device(); }
  void setDevice(c10::Device device) const override { uncheckedSetDevice(device); }
  void uncheckedSetDevice(c10::Device device) const noexcept override { device_ = device.index(); }
  c10::Device exchangeDevice(c10::Device device) const override {
    return {c10::kPrivateUse1, std::exchange(device_, device.index())};
  }

  c10::Stream getStream(c10::Device device) const noexcept override { return stream_of(device, stream_); }
  c10::Stream getDefaultStream(c10::Device device) const override { return stream_of(device, 0); }
  c10::Stream getNewStream(c10::Device device, int /*priority*/) const override {
    const c10::StreamId id = ++streams_made_;
    is_apart_.at(id) = true;
    return stream_of(device, id);
  }
  c10::Stream getStreamFromGlobalPool(c10::Device device, bool /*high_priority*/) const override {
    return getNewStream(device, 0);
  }
  c10::Stream exchangeStream(c10::Stream stream) const noexcept override {
    return stream_of(stream.device(), std::exchange(stream_, stream.id()));
  }
  void block(void* /*event*/, const c10::Stream& stream) const override { is_apart_.at(stream.id()) = false; }

 private:
  static c10::Stream stream_of(c10::Device device, c10::StreamId id) {
    return c10::Stream(c10::Stream::UNSAFE, device.has_index() ? device : current_device(), id);
  }

  static inline thread_local c10::DeviceIndex device_ = 0;
  static inline thread_local c10::StreamId stream_ = 0;
  static inline std::atomic<c10::StreamId> streams_made_ = 0;
};

}  // namespace nccl_like
