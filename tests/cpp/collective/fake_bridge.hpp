// Bridges between hosts that are threads of one process.
#pragma once

#include <algorithm>
#include <deque>
#include <mutex>
#include <vector>

#include "instep/collective/bridge.hpp"
#include "instep/collective/reductions.hpp"

namespace instep::collective {

// What joins the ranks of one place. A call ends on the thread of the last host to make it.
class FakeNetwork {
 public:
  struct Call {
    Input own;
    Output result;
    journal::DType dtype;
    journal::ReduceOp op;  // none for a gather
    Bridge::Done done;
  };

  explicit FakeNetwork(int hosts) : waiting_(hosts) {}

  void add(int host, Call call) {
    const std::lock_guard lock(mutex_);
    if (cut_) {
      return call.done("cut");
    }
    carried_ += call.own.size();
    waiting_[host].push_back(std::move(call));
    if (std::ranges::none_of(waiting_, &std::deque<Call>::empty)) {
      run_oldest();
    }
  }

  void cut() {
    const std::lock_guard lock(mutex_);
    cut_ = true;
    for (std::deque<Call>& calls : waiting_) {
      for (const Call& call : std::exchange(calls, {})) {
        call.done("cut");
      }
    }
  }

  // The bytes that all hosts have handed in.
  std::size_t carried() {
    const std::lock_guard lock(mutex_);
    return carried_;
  }

 private:
  void run_oldest() {
    const Call& model = waiting_[0].front();
    std::vector<std::byte> result;
    std::vector<const std::byte*> sources;
    for (const std::deque<Call>& calls : waiting_) {
      const Call& call = calls.front();
      if (call.own.size() != model.own.size() || call.op != model.op) {
        std::abort();  // as Gloo may
      }
      result.insert(result.end(), call.own.begin(), call.own.end());
      sources.push_back(call.own.data());
    }
    if (model.op != journal::ReduceOp::none) {
      const Reducer reducer(model.dtype, model.op);
      result.resize(model.own.size());
      reducer.kernel(sources, result.data(), nullptr, result.size() / reducer.element_bytes);
    }
    for (std::deque<Call>& calls : waiting_) {
      std::ranges::copy(result, calls.front().result.begin());
      calls.front().done("");
      calls.pop_front();
    }
  }

  std::mutex mutex_;
  std::vector<std::deque<Call>> waiting_;
  std::size_t carried_ = 0;
  bool cut_ = false;
};

class FakeBridge final : public Bridge {
 public:
  FakeBridge(FakeNetwork& network, int host, int host_count)
      : Bridge(host_count), network_(network), host_(host) {}

  void gather(Input own, Output all, Done done) override {
    network_.add(host_, {own, all, journal::DType::bytes, journal::ReduceOp::none, std::move(done)});
  }
  [[nodiscard]] bool can_reduce(journal::DType dtype) const override {
    return dtype != journal::DType::uint32;
  }
  void reduce(Output data, journal::DType dtype, journal::ReduceOp op, Done done) override {
    network_.add(host_, {data, data, dtype, op, std::move(done)});
  }
  void interrupt() override { network_.cut(); }
  void close() override {}

 private:
  FakeNetwork& network_;
  int host_;
};

}  // namespace instep::collective
