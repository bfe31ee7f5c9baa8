#include "instep/collective/transport.hpp"

#include <stdexcept>

#include "instep/os/process.hpp"

namespace instep::collective {
namespace {

constexpr auto kRelaxed = std::memory_order_relaxed;  // see the members' comment

template <typename Number>
void add(std::atomic<Number>& counter, int change) {
  counter.store(counter.load(kRelaxed) + change, kRelaxed);
}

// `help` gives up where `wait` would sleep.
constexpr os::Time kNoSleep = os::Time::min();

// Beside a bridge, a wait that is not over at once is mostly for the network, whose threads need the core.
class Pace {
 public:
  explicit Pace(bool beside_bridge) : beside_bridge_(beside_bridge) {}

  bool spin() { return (!beside_bridge_ || ++turns_ < kTurnsBesideBridge) && spinner_.spin(); }
  void restart() {
    turns_ = 0;
    spinner_.restart();
  }

 private:
  static constexpr std::uint64_t kTurnsBesideBridge = 80;

  bool beside_bridge_;
  std::uint64_t turns_ = 0;
  os::Spinner spinner_;
};

}  // namespace

Transport::Transport(std::shared_ptr<const Segment> segment, Rank rank)
    : mapping_(std::move(segment)),
      segment_(*mapping_),
      rank_(rank),
      rounds_(segment_, rank),
      messages_(segment_, rank) {
  if (rank < 0 || rank >= segment_.ranks()) {
    throw std::invalid_argument("the rank is not in this group");
  }
}

Transport::~Transport() { close(); }

bool Transport::idle() {
  const std::lock_guard lock(queue_mutex_);
  return unfinished_collectives_.load(kRelaxed) == 0;
}

void Transport::submit(Request& request) {
  const std::lock_guard lock(queue_mutex_);
  submitted_.push(request);
  has_submitted_.store(true, kRelaxed);
  add(unfinished_, 1);
  add(unfinished_collectives_, request.call.point_to_point() ? 0 : 1);
}

void Transport::run_in_background() {
  {
    const std::lock_guard lock(queue_mutex_);
    wake_worker();
  }
  segment_.bell(rank_).ring();
}

// Called with `engine_mutex_` held.
bool Transport::advance() {
  if (has_submitted_.load(kRelaxed)) {
    const std::lock_guard lock(queue_mutex_);
    has_submitted_.store(false, kRelaxed);
    while (Request* request = submitted_.pop()) {
      request->call.point_to_point() ? messages_.add(*request) : rounds_.add(*request);
    }
  }
  RequestQueue ended;
  bool moved = false;
  if (closed_.load(kRelaxed)) {
    rounds_.fail_all({Reason::closed, rank_}, ended);
    messages_.fail_all({Reason::closed, rank_}, ended);
  } else {
    moved = rounds_.advance(ended);
    moved = messages_.advance(ended) || moved;
  }
  if (ended.empty()) {
    return moved;
  }
  bool others_wait = false;
  while (Request* request = ended.pop()) {
    if (!request->failure.cause) {
      request->on_success();
    }
    const std::lock_guard lock(queue_mutex_);
    add(unfinished_, -1);
    add(unfinished_collectives_, request->call.point_to_point() ? 0 : -1);
    finished_.push(*request);
    has_finished_.store(true, kRelaxed);
    others_wait = callers_.load(kRelaxed) + (worker_drives_ ? 1 : 0) > 1 || closed_.load(kRelaxed);
    // Release: pairs with `Request::finished`.
    request->finished_.store(true, std::memory_order_release);
  }
  if (others_wait) {
    segment_.bell(rank_).ring();
  }
  return true;
}

template <typename Done>
bool Transport::drive(Done done, os::Time deadline, SleepListener* listener) {
  os::Bell& bell = segment_.bell(rank_);
  Pace spinner(bridge_ != nullptr);
  while (!done()) {
    std::unique_lock engine(engine_mutex_, std::try_to_lock);
    if (engine) {
      const bool moved = advance();
      engine.unlock();
      if (moved) {
        spinner.restart();
        continue;
      }
    }
    if (spinner.spin()) {
      continue;
    }
    if (os::Clock::now() >= deadline) {
      return done();
    }
    const os::Bell::Ticket ticket = bell.arm();
    engine.lock();
    const bool moved = advance();
    const os::Time wake_at = moved ? deadline : std::min(deadline, rounds_.keep_time());
    engine.unlock();
    if (moved) {
      spinner.restart();
    } else if (!done()) {
      if (listener != nullptr) {
        listener->before_sleep();
      }
      bell.sleep(ticket, wake_at);
    }
  }
  return true;
}

template <typename Done>
bool Transport::drive_as_caller(Request* own, Done done, os::Time deadline, SleepListener* listener) {
  // Other requests' callbacks may block, so they go to a worker, and must not wait until this wait ends.
  const auto done_or_hand_off = [&] {
    if (done()) {
      return true;
    }
    if (has_finished_.load(kRelaxed)) {
      const std::lock_guard lock(queue_mutex_);
      wake_worker();
    }
    return false;
  };
  std::unique_lock lock(queue_mutex_);
  add(callers_, 1);
  lock.unlock();
  const bool finished = drive(done_or_hand_off, deadline, listener);
  lock.lock();
  add(callers_, -1);
  Request* claimed =
      finished ? finished_.take([&](const Request& request) { return &request == own; }) : nullptr;
  has_finished_.store(!finished_.empty(), kRelaxed);
  wake_worker();
  lock.unlock();
  if (claimed != nullptr) {
    claimed->on_done();
  }
  return finished;
}

bool Transport::wait(Request& request, os::Time deadline, SleepListener* listener) {
  return drive_as_caller(
      &request, [&] { return request.finished(); }, deadline, listener);
}

void Transport::help(Request& request) { wait(request, kNoSleep); }

void Transport::drain(SleepListener* listener) {
  drive_as_caller(
      nullptr, [&] { return unfinished_collectives_.load(kRelaxed) == 0; }, os::kNever, listener);
}

bool Transport::worker_needed() const {
  return !finished_.empty() ||
         (unfinished_.load(kRelaxed) > 0 && callers_.load(kRelaxed) == 0 && !worker_drives_);
}

// Called with `queue_mutex_` held.
void Transport::wake_worker() {
  if (!worker_needed() || closed_.load(kRelaxed)) {
    return;
  }
  if (idle_workers_ > 0) {
    work_to_do_.notify_one();
  } else if (workers_.size() < kMaxWorkers) {
    ++idle_workers_;
    workers_.emplace_back([this] { work(); });
  }
}

void Transport::work() {
  os::become_background_thread();
  std::unique_lock lock(queue_mutex_);
  while (true) {
    work_to_do_.wait(lock, [&] { return closed_.load(kRelaxed) || worker_needed(); });
    if (closed_.load(kRelaxed)) {
      return;
    }
    --idle_workers_;
    if (Request* request = finished_.pop()) {
      has_finished_.store(!finished_.empty(), kRelaxed);
      wake_worker();
      lock.unlock();
      request->on_done();
      lock.lock();
    } else {
      worker_drives_ = true;
      lock.unlock();
      drive(
          [&] {
            return has_finished_.load(kRelaxed) || callers_.load(kRelaxed) > 0 ||
                   unfinished_.load(kRelaxed) == 0;
          },
          os::kNever, nullptr);
      lock.lock();
      worker_drives_ = false;
    }
    ++idle_workers_;
  }
}

void Transport::close() {
  std::unique_lock lock(queue_mutex_);
  if (closed_.exchange(true, kRelaxed)) {
    return;
  }
  std::vector<std::thread> workers = std::move(workers_);
  lock.unlock();
  work_to_do_.notify_all();
  {
    const std::lock_guard engine(engine_mutex_);
    advance();
  }
  segment_.depart(rank_);
  // Before the workers are joined, since one's callback may be waiting for another request's.
  for (lock.lock(); Request* request = finished_.pop(); lock.lock()) {
    lock.unlock();
    request->on_done();
  }
  lock.unlock();
  for (std::thread& worker : workers) {
    worker.join();
  }
  if (bridge_) {
    bridge_->close();
  }
}

}  // namespace instep::collective
