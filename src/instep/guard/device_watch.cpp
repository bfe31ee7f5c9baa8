#include "instep/guard/device_watch.hpp"

#include <thread>

namespace instep::guard {
namespace {

constexpr auto kSuccess = static_cast<std::int64_t>(c10d::WorkResult::SUCCESS);

const c10::impl::DeviceGuardImplInterface& driver_of(const c10::Stream& stream) {
  return *c10::impl::getDeviceGuardImpl(stream.device_type());
}

// An event that cannot be read proves nothing. After a fault on the device, the program gets the error
// itself.
bool is_pending(void* event, const c10::Stream& stream) try {
  driver_of(stream).setDevice(stream.device());
  return may_query_events(stream.device()) && !driver_of(stream).queryEvent(event);
} catch (const std::exception&) {
  return false;
}

}  // namespace

DeviceWatch::~DeviceWatch() {
  for (const Marker& marker : markers_) {
    driver_of(marker.stream).destroyEvent(marker.event, marker.stream.device_index());
  }
}

void DeviceWatch::enter(const Call& call) {
  const std::lock_guard lock(mutex_);
  entered_.push_back(call);
}

void DeviceWatch::leave(const Call& call) {
  const std::lock_guard lock(mutex_);
  std::erase_if(entered_, [&](const Call& other) { return other.subject == call.subject; });
}

void DeviceWatch::follow(const Call& call, c10d::Work& work) {
  FuturePtr result;
  try {
    // Within a coalesced block a Work is only a token. It says that it is complete, and its future never
    // does.
    result = work.isCompleted() ? FuturePtr() : work.getFutureResult();
  } catch (const c10::Error&) {
    return;  // this kind of Work cannot be followed
  }
  if (result) {
    const std::lock_guard lock(mutex_);
    promised_.push_back({call, std::move(result)});
  }
}

void DeviceWatch::follow(const Call& call, c10::Device device) {
  const c10::Stream stream = c10::impl::getDeviceGuardImpl(device.type())->getStream(device);
  const std::lock_guard marking(marking_);
  const auto known = std::ranges::find(markers_, stream, &Marker::stream);
  void* event = known == markers_.end() ? nullptr : known->event;
  driver_of(stream).record(&event, stream, stream.device_index(), c10::EventFlag::PYTORCH_DEFAULT);
  const std::lock_guard lock(mutex_);
  if (known == markers_.end()) {
    markers_.push_back({call, stream, event});
  } else {
    known->call = call;
  }
}

std::vector<DeviceWatch::Call> DeviceWatch::unfinished() {
  std::unique_lock lock(mutex_);
  std::vector<Call> calls = entered_;
  std::erase_if(promised_, [&](const Promised& promised) {
    c10::ivalue::Future& result = *promised.result;
    if (!result.completed()) {
      return promised.result.use_count() == 1;  // nobody is left to complete it
    }
    if (!failed_ && (result.hasError() || result.constValue() != c10::IValue(kSuccess))) {
      failed_ = promised.call;
    }
    return true;
  });
  std::ranges::transform(promised_, std::back_inserter(calls), &Promised::call);
  const std::vector<Marker> markers = markers_;
  lock.unlock();
  for (const Marker& marker : markers) {
    if (is_pending(marker.event, marker.stream)) {
      calls.push_back(marker.call);
    }
  }
  return calls;
}

void DeviceWatch::write(Call call, journal::Record::Kind kind) const {
  call.kind = kind;
  call.group = group_->id;
  group_->writer.append(call);
}

void DeviceWatch::report() {
  using Kind = journal::Record::Kind;
  const std::vector<Call> calls = unfinished();
  const auto first = std::ranges::min_element(calls, {}, &Call::subject);
  const auto oldest = first == calls.end() ? std::nullopt : std::optional(first->subject);
  // Only a call that is seen twice is worth a record.
  const auto lasting = std::exchange(last_oldest_, oldest) == oldest ? oldest : std::nullopt;
  if (std::exchange(reported_, lasting) != lasting) {
    lasting ? write(*first, Kind::unfinished) : write({}, Kind::caught_up);
  }

  std::unique_lock lock(mutex_);
  const std::optional<Call> victim = failed_ || !lasting ? failed_ : *first;
  lock.unlock();
  // An error that touches no call is no fault: a peer that has finished may close its connections.
  if (const auto error = victim && !error_reported_ ? backend_->getError() : c10d::ErrorType::SUCCESS;
      error != c10d::ErrorType::SUCCESS) {
    error_reported_ = true;
    write(*victim, error == c10d::ErrorType::TIMEOUT ? Kind::device_timed_out : Kind::device_error);
  }
}

void DeviceWatch::await_collectives() {
  // On a thread of its own, since reading events changes a thread's device and its mode of capture.
  std::thread([this] {
    const auto is_collective = [](const Call& call) { return !call.call.point_to_point(); };
    while (!group_->ended_by_verdict() && std::ranges::any_of(unfinished(), is_collective)) {
      std::this_thread::sleep_for(std::chrono::milliseconds(2));
    }
  }).join();
}

}  // namespace instep::guard
