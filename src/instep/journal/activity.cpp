#include "instep/journal/activity.hpp"

#include <algorithm>
#include <utility>

#include "instep/journal/journal.hpp"

namespace instep::journal {
namespace {

std::uint64_t clock_ticks() { return os::Clock::now().time_since_epoch().count(); }

std::uint64_t peek(const std::atomic<std::uint64_t>& word) { return word.load(std::memory_order_relaxed); }

void poke(std::atomic<std::uint64_t>& word, std::uint64_t value) {
  word.store(value, std::memory_order_relaxed);
}

}  // namespace

std::optional<Milestone> Activity::best_milestone() const {
  for (const Milestone milestone : {Milestone::commit, Milestone::update, Milestone::backward_pass}) {
    if (count(milestone).total > 0) {
      return milestone;
    }
  }
  return std::nullopt;
}

Meter::Wait::Wait(Meter& meter, const Awaited& awaited) : thread_(this_thread_id()) {
  if (thread_ == meter.main_thread_.load(std::memory_order_relaxed) &&
      (peek(meter.waited_[0]) | peek(meter.waited_[1])) % 2 == 0) {
    const std::uint64_t now = clock_ticks();
    word_ = &meter.waited_[static_cast<std::size_t>(awaited)];
    poke(meter.waiting_since_, now);
    poke(*word_, peek(*word_) - 2 * now + 1);
  }
}

void Meter::Wait::end() {
  // A child that was forked during the wait shares the memory, and must leave it alone.
  auto* word = std::exchange(word_, nullptr);
  if (word != nullptr && (this_thread_id() == thread_ || getpid() == thread_)) {
    poke(*word, peek(*word) - 1 + 2 * clock_ticks());
  }
}

void Meter::count(const Milestone& milestone) {
  const auto index = static_cast<std::size_t>(milestone);
  poke(counted_at_[index], clock_ticks());
  poke(counts_[index], peek(counts_[index]) + 1);
}

// A crashing rank may have overwritten the memory, so no time is taken to be later than now.
Activity Meter::read() const {
  const std::array words{peek(waited_[0]), peek(waited_[1])};
  const std::uint64_t now = clock_ticks();
  const auto bounded = [now](std::uint64_t ticks) { return os::Duration(std::min(ticks, now)); };
  const auto total = [&](std::uint64_t word) { return bounded((word + word % 2 * 2 * now) / 2); };
  Activity activity{.at = os::Time(bounded(now)),
                    .job_step = peek(job_step_),
                    .peers = total(words[0]),
                    .data = total(words[1]),
                    .awaited_since = os::Time(bounded(peek(waiting_since_)))};
  if ((words[0] | words[1]) % 2 == 1) {
    activity.awaited = words[0] % 2 == 1 ? Awaited::peers : Awaited::data;
  }
  for (std::size_t index = 0; index < counts_.size(); ++index) {
    activity.counts[index] = {peek(counts_[index]), os::Time(bounded(peek(counted_at_[index])))};
  }
  return activity;
}

}  // namespace instep::journal
