// A group's stream, and the watchdog that notes how its calls end.
#pragma once

#include <c10/util/env.h>

#include <deque>
#include <iostream>
#include <thread>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "device.hpp"

namespace nccl_like {

using Clock = std::chrono::steady_clock;
using FuturePtr = c10::intrusive_ptr<c10::ivalue::Future>;
using StorePtr = c10::intrusive_ptr<c10d::Store>;

class Communicator {
 public:
  Communicator(StorePtr store, int rank, int size) : store_(std::move(store)), wire_(rank, size) {}
  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;
  ~Communicator() {
    aborted_ = closed_ = true;
    wake_.notify_all();
    stream_.join();
    watchdog_.join();
  }

  void connect() {
    const std::lock_guard lock(connecting_);
    if (store_) {
      wire_.connect_all(*store_);
      store_.reset();
    }
  }

  // Returns the future that the watchdog completes with a `WorkResult`.
  FuturePtr enqueue(const KernelPtr& kernel, std::chrono::milliseconds timeout) {
    TORCH_CHECK_WITH(DistBackendError, !aborted_, "NCCL communicator was aborted");
    connect();
    auto result = c10::make_intrusive<c10::ivalue::Future>(c10::AnyEnumType::get());
    Device::get().launch(kernel);
    const std::lock_guard lock(mutex_);
    queue_.push_back(kernel);
    watched_.push_back({kernel, result, Clock::now() + timeout});
    wake_.notify_all();
    return result;
  }

  // What is in flight ends with no result and no error.
  void abort() { aborted_ = true; }
  void cut() { cut_ = true; }
  void fail() {
    cut();
    error_ = c10d::ErrorType::COMM_ERROR;
  }
  [[nodiscard]] c10d::ErrorType error() const { return error_; }

  void drain() {
    std::unique_lock lock(mutex_);
    wake_.wait(lock, [&] { return queue_.empty(); });
  }

 private:
  struct Watched {
    KernelPtr kernel;
    FuturePtr result;
    Clock::time_point deadline;
  };

  void run_stream() {
    const at::DisableRecordFunctionGuard unhooked;
    const c10::InferenceMode plain;
    std::unique_lock lock(mutex_);
    while (!closed_ || !queue_.empty()) {
      if (queue_.empty()) {
        wake_.wait_for(lock, kPeriod);
        continue;
      }
      const KernelPtr kernel = queue_.front();
      lock.unlock();
      Device::get().wait_until([&] { return aborted_ || (!cut_ && Device::all_finished(kernel->after)); });
      wire_.run(kernel->transfers, aborted_);
      for (const auto& action : std::exchange(kernel->afterwards, {})) {
        if (!aborted_) {
          action();
        }
      }
      Device::get().finish(*kernel);
      lock.lock();
      queue_.pop_front();
      wake_.notify_all();
    }
  }

  void run_watchdog() {
    for (; !closed_; std::this_thread::sleep_for(kPeriod)) {
      if (wire_.lost_peer()) {
        Device::get().runs_ahead = true;
        if (notices_dead_peers_) {
          fail();
        }
      }
      std::unique_lock lock(mutex_);
      while (!watched_.empty()) {
        const Watched first = watched_.front();
        if (error_ == c10d::ErrorType::SUCCESS && !first.kernel->finished) {
          if (Clock::now() < first.deadline) {
            break;
          }
          error_ = c10d::ErrorType::TIMEOUT;
        }
        watched_.pop_front();
        lock.unlock();
        first.result->markCompleted(static_cast<std::int64_t>(error_.load()));  // WorkResult has these values
        handle_error();
        lock.lock();
      }
    }
  }

  // TORCH_NCCL_ASYNC_ERROR_HANDLING: 0 does nothing, 2 aborts the communicator, 1 and 3 end the process.
  void handle_error() {
    if (error_ == c10d::ErrorType::SUCCESS || handling_ == "0") {
      return;
    }
    aborted_ = aborted_ || handling_ == "2";
    if (handling_ != "2") {
      std::cerr << "nccl_like: the watchdog takes the process down\n";
      std::abort();
    }
  }

  static constexpr std::chrono::milliseconds kPeriod{50};

  const std::string handling_ = c10::utils::get_env("TORCH_NCCL_ASYNC_ERROR_HANDLING").value_or("3");
  const bool notices_dead_peers_ = c10::utils::has_env("NCCL_LIKE_NOTICES_DEAD_PEERS");
  std::mutex connecting_;
  StorePtr store_;  // until it is connected
  Wire wire_;
  std::atomic<bool> cut_ = false;
  std::atomic<bool> aborted_ = false;
  std::atomic<bool> closed_ = false;
  std::atomic<c10d::ErrorType> error_ = c10d::ErrorType::SUCCESS;
  std::mutex mutex_;
  std::condition_variable wake_;
  std::deque<KernelPtr> queue_;
  std::deque<Watched> watched_;
  std::thread stream_{[this] { run_stream(); }};
  std::thread watchdog_{[this] { run_watchdog(); }};
};

}  // namespace nccl_like
