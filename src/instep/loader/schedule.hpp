// Which worker makes which batch, and whose batch is given next. It does no I/O.
#pragma once

#include <algorithm>
#include <deque>
#include <optional>
#include <string>
#include <vector>

#include "instep/loader/ring.hpp"
#include "instep/os/clock.hpp"

namespace instep::loader {

struct Task {
  Ticket ticket = 0;
  std::int64_t number = 0;  // of the batch in its pass
  std::string bytes;        // kept for a replacement
  os::Time sent_at;
};

// A worker makes its tasks in the order in which it got them.
class Schedule {
 public:
  Schedule(int workers, int depth, bool in_order) : lanes_(workers), depth_(depth), in_order_(in_order) {}

  // Forgets all tasks. The pass begins with the worker `turn`.
  void begin(int turn) {
    std::ranges::fill(lanes_, Lane{});
    turn_ = turn % size();
  }

  // The worker that should get a task now. In order they take turns, as torch's do.
  [[nodiscard]] std::optional<int> vacancy() const {
    std::optional<int> chosen;
    for (int step = 0; step < size(); ++step) {
      const int worker = (turn_ + step) % size();
      if (!lanes_[worker].retired && (!chosen || (!in_order_ && load(worker) < load(*chosen)))) {
        chosen = worker;
      }
    }
    return chosen && load(*chosen) < depth_ ? chosen : std::nullopt;
  }

  Task& assign(int worker, std::int64_t number, std::string bytes) {
    turn_ = (worker + 1) % size();
    return lanes_[worker].tasks.emplace_back(Task{next_ticket_++, number, std::move(bytes)});
  }

  // The workers whose next batch may be given now, the longest awaited first.
  [[nodiscard]] std::vector<int> awaited() const {
    std::vector<int> workers;
    for (int worker = 0; worker < size(); ++worker) {
      if (load(worker) > 0) {
        workers.push_back(worker);
      }
    }
    std::ranges::sort(workers, {}, [&](int worker) { return tasks(worker).front().ticket; });
    workers.resize(std::min(workers.size(), in_order_ ? 1 : workers.size()));
    return workers;
  }

  // The worker with which a pass that resumed here would begin.
  [[nodiscard]] int turn() const {
    const std::vector<int> workers = awaited();
    return workers.empty() ? turn_ : workers.front();
  }

  void finish(int worker) { lanes_[worker].tasks.pop_front(); }
  // Its part of an iterable dataset has ended.
  void retire(int worker) { lanes_[worker] = {.retired = true}; }

  [[nodiscard]] const std::deque<Task>& tasks(int worker) const { return lanes_[worker].tasks; }
  [[nodiscard]] std::deque<Task>& tasks(int worker) { return lanes_[worker].tasks; }
  [[nodiscard]] Ticket next_ticket() const { return next_ticket_; }
  [[nodiscard]] int size() const { return static_cast<int>(lanes_.size()); }

 private:
  struct Lane {
    std::deque<Task> tasks;
    bool retired = false;
  };

  [[nodiscard]] int load(int worker) const { return static_cast<int>(tasks(worker).size()); }

  std::vector<Lane> lanes_;
  int depth_;
  bool in_order_;
  int turn_ = 0;
  Ticket next_ticket_ = 1;
};

}  // namespace instep::loader
