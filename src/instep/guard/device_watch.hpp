// Follows one group's NCCL calls until the device has finished them. It holds no Work, and so no tensor.
#pragma once

#include <deque>
#include <mutex>
#include <optional>

#include "instep/guard/torch_versions.hpp"
#include "instep/rank/group.hpp"

namespace instep::guard {

class DeviceWatch {
 public:
  // `call` is the call's record, with its serial as the subject. It is `blocking` if its rank's stream waits
  // for it.
  using Call = journal::Record;

  DeviceWatch(std::shared_ptr<rank::Group> group, c10::intrusive_ptr<c10d::Backend> backend)
      : group_(std::move(group)), backend_(std::move(backend)) {}
  DeviceWatch(const DeviceWatch&) = delete;
  DeviceWatch& operator=(const DeviceWatch&) = delete;
  ~DeviceWatch();

  // A call is unfinished while its thread is in the backend, as when that connects.
  void enter(const Call& call);
  void leave(const Call& call);
  // For a call that has a Work.
  void follow(const Call& call, c10d::Work& work);
  // For a call that runs on the device's current stream.
  void follow(const Call& call, c10::Device device);

  // Writes in the journal what has changed since the last time. Only one thread calls it.
  void report();
  // As the backend's own shutdown does, but while the judge still sees the wait.
  void await_collectives();

 private:
  struct Promised {
    Call call;
    FuturePtr result;
  };
  // An event that is recorded again after each call on its stream.
  struct Marker {
    Call call;
    c10::Stream stream;
    void* event;
  };

  std::vector<Call> unfinished();
  void write(Call call, journal::Record::Kind kind) const;

  const std::shared_ptr<rank::Group> group_;
  const c10::intrusive_ptr<c10d::Backend> backend_;

  // Never held in a call to the device, which may block.
  std::mutex mutex_;
  std::vector<Call> entered_;
  std::deque<Promised> promised_;
  std::vector<Marker> markers_;
  std::optional<Call> failed_;
  std::mutex marking_;

  std::optional<journal::Serial> last_oldest_;
  std::optional<journal::Serial> reported_;
  bool error_reported_ = false;
};

}  // namespace instep::guard
