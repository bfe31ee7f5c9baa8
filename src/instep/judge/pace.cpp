#include "instep/judge/pace.hpp"

#include <cmath>

namespace instep::judge {
namespace {

// The others must lose this share of their time, and this many seconds a step.
constexpr double kLeastLostShare = 0.2;
constexpr double kLeastLostSeconds = 0.002;
// A rank that makes other numbers of steps than the rest has another role.
constexpr double kMostStepRateRatio = 1.25;

// A stretch is long if it takes this many usual steps more than its own, and this time, which covers the
// grain of the measure.
constexpr std::uint64_t kStepsInPause = 4;
constexpr std::chrono::milliseconds kShortestPause{100};
// Long ones that come more often are the rank's pace. A loader that is too slow has one for each round of
// its workers.
constexpr std::uint64_t kStepsBetweenPauses = 16;

template <typename Sum>
void add_to(Sum& sum, const Stretch& part) {
  sum.steps += part.steps;
  sum.length += part.length;
  sum.peers += part.peers;
  sum.data += part.data;
}

// Sums over some laps, in seconds.
struct Effort {
  double steps = 0;
  double length = 0;
  double peers = 0;
  double data = 0;
  double queued = 0;

  void add(const Lap& lap) {
    using Seconds = std::chrono::duration<double>;
    steps += static_cast<double>(lap.steps);
    length += Seconds(lap.length).count();
    peers += Seconds(lap.peers).count();
    data += Seconds(lap.data).count();
    queued += Seconds(lap.queued).count();
  }
  [[nodiscard]] double waiting() const { return peers / length; }
  [[nodiscard]] double rate() const { return steps / length; }
  [[nodiscard]] double loading() const { return data / steps; }
  [[nodiscard]] double computing() const { return std::max(0.0, length - peers - data) / steps; }
};

// Of two middle values it takes the higher, so up to half of the ranks may be slow.
double median_of(std::span<const Effort> efforts, double (Effort::*measure)() const) {
  std::vector<double> values(efforts.size());
  std::ranges::transform(efforts, values.begin(), measure);
  const auto middle = values.begin() + std::ssize(values) / 2;
  std::ranges::nth_element(values, middle);
  return *middle;
}

bool has_enough_laps(const std::deque<Lap>& laps) {
  return std::ssize(laps) >= kSteadyLaps &&
         std::all_of(laps.end() - kSteadyLaps, laps.end(),
                     [](const Lap& lap) { return lap.steps > 0 && lap.length > Duration{}; });
}

std::string step_time(double seconds) {
  return seconds < 10 ? std::to_string(std::lround(seconds * 1000)) + " ms"
                      : std::to_string(std::lround(seconds)) + " s";
}

Verdict warning_for(const std::vector<Rank>& slow, std::span<const std::deque<Lap>> ranks,
                    std::span<const Effort> whole) {
  std::vector<Effort> rest;
  for (Rank rank = 0; rank < std::ssize(whole); ++rank) {
    if (!std::ranges::binary_search(slow, rank)) {
      rest.push_back(whole[rank]);
    }
  }
  const double loading = median_of(rest, &Effort::loading);
  const double computing = median_of(rest, &Effort::computing);
  const auto by_data = [&](Rank rank) {
    return whole[rank].loading() - loading > whole[rank].computing() - computing;
  };
  const bool one = slow.size() == 1;
  const std::string their = one ? "its " : "their ";
  const auto with_data = std::ranges::count_if(slow, by_data);
  const std::string cause = with_data == 0                  ? "compute"
                            : with_data == std::ssize(slow) ? "data"
                                                            : "data or compute";
  Verdict warning{.kind = Kind::stalled,
                  .culprits = slow,
                  .summary = "warning: " + name_ranks(slow) + (one ? " is" : " are") +
                             " steadily slower than the rest, because of " + their + cause};
  for (const Rank rank : slow) {
    const Lap::Line& line = by_data(rank) ? ranks[rank].back().loading : ranks[rank].back().computing;
    warning.ranks.push_back({rank, by_data(rank) ? "waiting for data" : "computing", line.file, line.line});
  }
  const Rank worst = std::ranges::min(slow, {}, [&](Rank rank) { return whole[rank].waiting(); });
  const auto length = std::chrono::duration<double>(whole[worst].length);
  warning.hint = "Rank " + std::to_string(worst) +
                 (by_data(worst) ? " waits " + step_time(whole[worst].loading()) + " a step for data"
                                 : " computes for " + step_time(whole[worst].computing()) + " a step") +
                 ", the others " + step_time(by_data(worst) ? loading : computing) + ".\nThey have spent " +
                 std::to_string(std::lround(100 * median_of(rest, &Effort::waiting))) + "% of the last " +
                 describe(std::chrono::duration_cast<Duration>(length)) +
                 " waiting. `instep top` shows every rank.";
  return warning;
}

}  // namespace

void Stopwatch::add(const Stretch& part) {
  add_to(open_, part);
  open_.has_messages |= part.has_messages;
  if (part.steps > 0) {
    const Stretch stretch = std::exchange(open_, {});
    if (!is_pause(stretch) && !stretch.has_messages) {
      add_to(lap_, stretch);
    }
  }
}

// The time before the first step is one too.
bool Stopwatch::is_pause(const Stretch& stretch) {
  if (!usual_) {
    usual_.emplace();
    return true;
  }
  if (usual_->steps > 0 && stretch.length > usual_->length / static_cast<double>(usual_->steps) *
                                                    static_cast<double>(stretch.steps + kStepsInPause) +
                                                kShortestPause) {
    return std::exchange(*usual_, {}).steps >= kStepsBetweenPauses;
  }
  add_to(*usual_, stretch);
  return false;
}

std::optional<Verdict> find_slow_ranks(std::span<const std::deque<Lap>> ranks) {
  if (ranks.size() < 2 || !std::ranges::all_of(ranks, has_enough_laps)) {
    return std::nullopt;
  }
  std::vector<Effort> whole(ranks.size());
  std::vector<bool> steady(ranks.size(), true);
  for (int age = 1; age <= kSteadyLaps; ++age) {
    std::vector<Effort> lap(ranks.size());
    for (std::size_t rank = 0; rank < ranks.size(); ++rank) {
      lap[rank].add(*(ranks[rank].end() - age));
      whole[rank].add(*(ranks[rank].end() - age));
    }
    const double usual = median_of(lap, &Effort::waiting);
    for (std::size_t rank = 0; rank < ranks.size(); ++rank) {
      // Time without a core is the machine's doing, and says nothing about this rank.
      const double lost = usual - lap[rank].waiting() - lap[rank].queued / lap[rank].length;
      steady[rank] = steady[rank] && lost >= kLeastLostShare && lost / lap[rank].rate() >= kLeastLostSeconds;
    }
  }
  const double rate = std::ranges::max(whole, {}, &Effort::waiting).rate();
  std::vector<Rank> slow;
  for (Rank rank = 0; rank < std::ssize(ranks); ++rank) {
    if (steady[rank] &&
        std::max(whole[rank].rate() / rate, rate / whole[rank].rate()) <= kMostStepRateRatio) {
      slow.push_back(rank);
    }
  }
  return slow.empty() ? std::nullopt : std::optional(warning_for(slow, ranks, whole));
}

std::optional<Verdict> Pace::add(std::span<const Lap> laps, int world_size) {
  if (warned_) {
    return std::nullopt;
  }
  if (std::ssize(ranks_) != world_size) {
    ranks_.assign(world_size, {});
    heard_.clear();
  }
  for (const Lap& lap : laps) {
    if (lap.rank >= 0 && lap.rank < world_size) {
      std::deque<Lap>& own = ranks_[lap.rank];
      own.push_back(lap);
      if (std::ssize(own) > kSteadyLaps) {
        own.pop_front();
      }
      heard_.insert(lap.rank);
    }
  }
  if (std::ssize(heard_) < world_size) {
    return std::nullopt;
  }
  heard_.clear();
  std::optional<Verdict> warning = find_slow_ranks(ranks_);
  warned_ = warning.has_value();
  return warning;
}

}  // namespace instep::judge
