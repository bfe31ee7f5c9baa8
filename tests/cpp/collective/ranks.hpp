// Runs a group's ranks as threads over one mapping, so that the sanitizers see all of them.
#pragma once

#include <functional>
#include <future>
#include <memory>
#include <thread>
#include <vector>

#include "instep/collective/moves.hpp"
#include "instep/collective/reductions.hpp"
#include "instep/collective/transport.hpp"

namespace instep::collective {

inline void run_ranks(int ranks, const std::function<void(Transport&)>& body, bool crowded = false) {
  const auto segment = std::make_shared<const Segment>(Segment::create(ranks, crowded));
  std::vector<std::jthread> threads;
  for (Rank rank = 0; rank < ranks; ++rank) {
    threads.emplace_back([&, rank] {
      Transport transport(segment, rank);
      body(transport);
    });
  }
}

template <typename T>
Output bytes_of(std::vector<T>& values) {
  return std::as_writable_bytes(std::span(values));
}

// A request that can be awaited with or without helping the transport.
class Awaitable : public Request {
 public:
  explicit Awaitable(Transport& transport) : transport_(transport) {}

  Reason wait() {
    transport_.wait(*this);
    return watch();
  }

  Reason watch() {
    done_future_.wait();
    return failure.cause.reason;
  }

 private:
  virtual void before_done() = 0;

  void on_done() noexcept final {
    before_done();
    // The waiter may destroy this request as soon as the value is set.
    std::promise<void>(std::move(done_)).set_value();
  }

  Transport& transport_;
  std::promise<void> done_;
  std::shared_future<void> done_future_ = done_.get_future();
};

// It is submitted when it is made.
class Pending final : public Awaitable {
 public:
  Pending(Transport& transport, journal::Call description, std::unique_ptr<Algorithm> algorithm,
          std::function<void()> callback = {}, std::chrono::milliseconds limit = std::chrono::seconds(60))
      : Awaitable(transport),
        algorithm_(std::move(algorithm)),
        step_(algorithm_.get()),
        callback_(std::move(callback)) {
    call = description;
    steps = {&step_, 1};
    timeout = limit;
    transport.submit(*this);
  }

  Pending(Transport& transport, journal::Op op, Rank peer, std::uint64_t tag, Output buffer)
      : Awaitable(transport) {
    call = {.op = op, .root = peer, .count = buffer.size(), .parts = tag};
    message = buffer;
    transport.submit(*this);
  }

 private:
  void before_done() override {
    if (callback_) {
      callback_();
    }
  }

  std::unique_ptr<Algorithm> algorithm_;
  Algorithm* step_ = nullptr;
  std::function<void()> callback_;
};

inline std::unique_ptr<Pending> start_sum(Transport& transport, std::vector<float>& values,
                                          std::function<void()> callback = {},
                                          std::chrono::milliseconds limit = std::chrono::seconds(60)) {
  const journal::Call call{
      journal::Op::all_reduce, journal::DType::float32, journal::ReduceOp::sum, false, 0, values.size()};
  return std::make_unique<Pending>(
      transport, call,
      std::make_unique<AllReduce>(transport.place(), bytes_of(values), Reducer(call.dtype, call.reduce)),
      std::move(callback), limit);
}

}  // namespace instep::collective
