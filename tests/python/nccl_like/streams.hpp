// Shows the device through c10's streams and events, so that code written for any device runs on it.
#pragma once

#include <c10/core/impl/DeviceGuardImplInterface.h>

#include "device.hpp"

namespace nccl_like {

template <c10::DeviceType kType>
class Streams : public c10::impl::NoOpDeviceGuardImpl<kType> {
 public:
  void record(void** event, const c10::Stream& stream, c10::DeviceIndex /*device*/,
              c10::EventFlag /*flag*/) const override {
    const std::lock_guard lock(mutex_);
    *event = *event != nullptr ? *event : new Event;
    *static_cast<Event*>(*event) = held_by(stream.id());
  }

  bool queryEvent(void* event) const override {
    const std::lock_guard lock(mutex_);
    return event == nullptr || Device::all_finished(*static_cast<Event*>(event));
  }

  void synchronizeEvent(void* event) const override {
    std::unique_lock lock(mutex_);
    const Event awaited = event == nullptr ? Event() : *static_cast<Event*>(event);
    lock.unlock();
    await(awaited);
  }

  void destroyEvent(void* event, c10::DeviceIndex /*device*/) const noexcept override {
    delete static_cast<Event*>(event);
  }

  bool queryStream(const c10::Stream& stream) const override {
    return Device::all_finished(held_by(stream.id()));
  }

  void synchronizeStream(const c10::Stream& stream) const override { await(held_by(stream.id())); }

  void synchronizeDevice(c10::DeviceIndex /*device*/) const override { Device::get().synchronize(); }

  // No `override`, since torch 2.11 lacks it.
  bool isStreamCapturing(const c10::Stream& /*stream*/) const { return Device::get().capturing; }

 protected:
  static Kernels held_by(c10::StreamId stream) {
    return is_apart_.at(stream) ? Kernels() : Device::get().current_stream();
  }

  static inline std::array<std::atomic<bool>, 1024> is_apart_{};  // by the stream's id

 private:
  using Event = Kernels;

  static void await(const Event& event) {
    Device::get().wait_until([&] { return Device::all_finished(event); });
  }

  mutable std::mutex mutex_;
};

}  // namespace nccl_like
