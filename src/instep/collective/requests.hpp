// One call in flight. Its caller owns it, and keeps it and its buffers alive until `on_done`.
#pragma once

#include <atomic>
#include <chrono>
#include <span>

#include "instep/collective/algorithm.hpp"
#include "instep/collective/failure.hpp"
#include "instep/journal/call.hpp"

namespace instep::collective {

class Request {
 public:
  Request() = default;
  Request(const Request&) = delete;
  Request& operator=(const Request&) = delete;
  virtual ~Request() = default;

  // Acquire: the results and `failure` are written before the flag.
  [[nodiscard]] bool finished() const { return finished_.load(std::memory_order_acquire); }

  journal::Call call;

  // Collectives. The steps run in turn; a coalesced call has several. With none, the request only waits
  // for the earlier ones, and the peers know nothing of it.
  std::span<Algorithm* const> steps;
  std::chrono::milliseconds timeout = std::chrono::milliseconds::max();  // counts time without progress

  // send and recv.
  Output message;
  Rank source = journal::kAnyRank;  // set when a recv has finished

  Failure failure;

 protected:
  // Runs before the request counts as finished, on whichever thread moved its last byte. It must not block.
  virtual void on_success() noexcept {}
  // Runs last, under no lock, on a thread that waits for this request or else on one of the transport's.
  // It may block, make further calls and destroy the request.
  virtual void on_done() noexcept {}

 private:
  friend class Transport;
  friend class RequestQueue;

  std::atomic<bool> finished_ = false;
  Request* next_ = nullptr;
};

// A list that needs no allocation. A request is in one at a time.
class RequestQueue {
 public:
  [[nodiscard]] bool empty() const { return first_ == nullptr; }
  [[nodiscard]] Request& front() const { return *first_; }

  void push(Request& request) {
    request.next_ = nullptr;
    (empty() ? first_ : last_->next_) = &request;
    last_ = &request;
  }

  Request* pop() {
    return take([](const Request&) { return true; });
  }

  // Removes and returns the oldest request that `matches`, or null.
  template <typename Predicate>
  Request* take(Predicate matches) {
    Request* before = nullptr;
    for (Request* request = first_; request != nullptr; before = std::exchange(request, request->next_)) {
      if (matches(*request)) {
        (before == nullptr ? first_ : before->next_) = request->next_;
        last_ = last_ == request ? before : last_;
        return request;
      }
    }
    return nullptr;
  }

 private:
  Request* first_ = nullptr;
  Request* last_ = nullptr;
};

}  // namespace instep::collective
