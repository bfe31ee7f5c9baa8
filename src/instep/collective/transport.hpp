// One rank's end of a group in shared memory. Any thread may call it.
//
// A thread that waits for a request moves the data itself, so a blocking call involves no other thread.
// While nobody waits, background workers do it, and they run the requests' callbacks.
#pragma once

#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "instep/collective/bridge.hpp"
#include "instep/collective/messages.hpp"
#include "instep/collective/rounds.hpp"

namespace instep::collective {

// Told when a wait stops spinning, so that short waits cost the journal nothing.
class SleepListener {
 public:
  virtual void before_sleep() = 0;

 protected:
  ~SleepListener() = default;
};

class Transport {
 public:
  Transport(const os::Descriptor& segment, Rank rank) : Transport(std::make_shared<Segment>(segment), rank) {}
  // Ranks that are threads of one process can share a mapping, which lets a race detector follow them.
  Transport(std::shared_ptr<const Segment> segment, Rank rank);
  Transport(const Transport&) = delete;
  Transport& operator=(const Transport&) = delete;
  ~Transport();

  [[nodiscard]] Place place() const { return {rank_, segment_.ranks(), segment_.chunk_bytes()}; }

  // For a group that spans hosts, before its first call. `close` closes it.
  void set_bridge(std::unique_ptr<Bridge> bridge) { bridge_ = std::move(bridge); }
  [[nodiscard]] Bridge* bridge() const { return bridge_.get(); }

  // Whether every collective that this thread knows to be submitted has ended, with its results in place.
  [[nodiscard]] bool idle();
  // Any thread may call the result, at any time, to have a waiting algorithm prepared again.
  [[nodiscard]] std::function<void()> waker() const {
    return [segment = mapping_, rank = rank_] { segment->bell(rank).ring(); };
  }

  // Queues the request. Follow it with `wait` or `run_in_background`.
  void submit(Request& request);
  void run_in_background();

  // False if the deadline passed first; the request then goes on in the background.
  bool wait(Request& request, os::Time deadline = os::kNever, SleepListener* listener = nullptr);
  // Works on the request for as long as that needs no sleep.
  void help(Request& request);

  // Fails what waits in the group, on every rank.
  void break_group(Reason reason) const { segment_.break_group({reason, rank_}); }

  // Waits until every collective submitted so far has ended.
  void drain(SleepListener* listener = nullptr);
  // Fails what is left, tells the peers, and ends the workers, so it is not for a worker to call.
  void close();

 private:
  // Each callback that blocks takes a worker. Gloo has two.
  static constexpr std::size_t kMaxWorkers = 4;

  template <typename Done>
  bool drive(Done done, os::Time deadline, SleepListener* listener);
  template <typename Done>
  bool drive_as_caller(Request* own, Done done, os::Time deadline, SleepListener* listener);
  bool advance();
  void work();
  [[nodiscard]] bool worker_needed() const;
  void wake_worker();

  std::shared_ptr<const Segment> mapping_;
  const Segment& segment_;
  Rank rank_;
  std::unique_ptr<Bridge> bridge_;

  // Held while data moves.
  std::mutex engine_mutex_;
  Rounds rounds_;
  Messages messages_;

  // Held only briefly, so that `submit` does not wait for a copy. Taken after `engine_mutex_`.
  std::mutex queue_mutex_;
  std::condition_variable work_to_do_;
  RequestQueue submitted_;
  RequestQueue finished_;  // their `on_done` has not run
  std::vector<std::thread> workers_;
  int idle_workers_ = 0;
  bool worker_drives_ = false;
  // Written under `queue_mutex_`, and read without it only as hints, so every access is relaxed.
  std::atomic<bool> has_submitted_ = false;
  std::atomic<bool> has_finished_ = false;
  std::atomic<bool> closed_ = false;
  std::atomic<int> callers_ = 0;  // threads in `wait`
  std::atomic<std::size_t> unfinished_ = 0;
  std::atomic<std::size_t> unfinished_collectives_ = 0;
};

}  // namespace instep::collective
