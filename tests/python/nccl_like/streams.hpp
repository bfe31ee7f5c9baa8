// Shows the device through c10's streams and events, so that code written for any device runs on it.
#pragma once

#include <c10/core/impl/DeviceGuardImplInterface.h>

#include "device.hpp"

namespace nccl_like {

class Streams final : public c10::impl::NoOpDeviceGuardImpl<c10::DeviceType::CPU> {
 public:
  static void install() { c10::impl::DeviceGuardImplRegistrar(c10::DeviceType::CPU, new Streams); }

  void record(void** event, const c10::Stream& /*stream*/, c10::DeviceIndex /*device*/,
              c10::EventFlag /*flag*/) const override {
    const std::lock_guard lock(mutex_);
    *event = *event != nullptr ? *event : new Event;
    *static_cast<Event*>(*event) = Device::get().current_stream();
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

  bool queryStream(const c10::Stream& /*stream*/) const override {
    return Device::all_finished(Device::get().current_stream());
  }

  void synchronizeStream(const c10::Stream& /*stream*/) const override {
    await(Device::get().current_stream());
  }

  void synchronizeDevice(c10::DeviceIndex /*device*/) const override { Device::get().synchronize(); }

  // No `override`, since torch 2.11 lacks it.
  bool isStreamCapturing(const c10::Stream& /*stream*/) const { return Device::get().capturing; }

 private:
  using Event = std::vector<KernelPtr>;

  static void await(const Event& event) {
    Device::get().wait_until([&] { return Device::all_finished(event); });
  }

  mutable std::mutex mutex_;
};

}  // namespace nccl_like
