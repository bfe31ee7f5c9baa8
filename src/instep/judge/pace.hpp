// Finds the ranks that the others keep waiting for. It does no I/O, and reads no clock.
#pragma once

#include <deque>
#include <span>
#include <tuple>
#include <utility>

#include "instep/judge/judge.hpp"

namespace instep::judge {

// A few seconds and a few steps of one rank.
struct Lap {
  struct Line {
    std::string file;  // empty where it is unknown
    int line = 0;
    auto fields() { return std::tie(file, line); }
    auto operator<=>(const Line&) const = default;
  };

  Rank rank = 0;
  std::uint64_t steps = 0;
  Duration length{};
  Duration peers{};
  Duration data{};
  Duration queued{};  // ready to run, with no core free
  // Where it has lately been found most often.
  Line computing;
  Line loading;
  auto fields() { return std::tie(rank, steps, length, peers, data, queued, computing, loading); }
};

// A rank is steadily slower once it has been so in this many laps in a row.
inline constexpr int kSteadyLaps = 6;
inline constexpr std::uint64_t kLeastStepsInLap = 3;

inline Duration least_lap(const Policy& policy) {
  return std::max<Duration>(policy.stall_notice / kSteadyLaps, std::chrono::seconds(1));
}

// A rank's time from the end of one step to that of a later one.
struct Stretch {
  std::uint64_t steps = 0;
  Duration length{};
  Duration peers{};
  Duration data{};
  bool has_messages = false;  // sends or receives
};

// Adds one rank's stretches up to laps. It leaves out what says nothing about the pace of its steps: a pause
// after many of them, as for validation, and the steps of a pipeline, whose stages differ by design.
class Stopwatch {
 public:
  // A part with no step in it waits for the next.
  void add(const Stretch& part);
  [[nodiscard]] const Lap& lap() const { return lap_; }
  Lap take_lap() { return std::exchange(lap_, {}); }

 private:
  bool is_pause(const Stretch& stretch);

  Lap lap_;
  Stretch open_;
  std::optional<Stretch> usual_;  // all since the last long one; unset before the first step
};

// `ranks` has every rank's laps, the newest last. The result is a warning.
std::optional<Verdict> find_slow_ranks(std::span<const std::deque<Lap>> ranks);

// Collects the laps of a job's ranks, which come host by host, and warns once.
class Pace {
 public:
  std::optional<Verdict> add(std::span<const Lap> laps, int world_size);
  // The ranks have started again.
  void forget() { ranks_.clear(); }

 private:
  std::vector<std::deque<Lap>> ranks_;
  std::set<Rank> heard_;  // since the last decision
  bool warned_ = false;
};

}  // namespace instep::judge
