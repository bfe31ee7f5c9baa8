// How many steps a rank has made, and how long its main thread has waited. Only people rely on these
// numbers, so every access is relaxed.
#pragma once

#include <sys/types.h>

#include <array>
#include <atomic>
#include <cstdint>
#include <optional>

#include "instep/os/clock.hpp"

namespace instep::journal {

// What can stand for a step. The last one that a rank has had is the best.
enum class Milestone : std::uint8_t { backward_pass, update, commit };
enum class Awaited : std::uint8_t { peers, data };

// One moment's values.
struct Activity {
  struct Count {
    std::uint64_t total = 0;
    os::Time last_at{};
  };

  os::Time at{};
  std::array<Count, 3> counts{};  // by Milestone
  std::uint64_t job_step = 0;     // unlike the count of commits, it goes on after a restart
  os::Duration peers{};
  os::Duration data{};
  std::optional<Awaited> awaited;
  os::Time awaited_since{};

  [[nodiscard]] const Count& count(Milestone milestone) const {
    return counts[static_cast<std::size_t>(milestone)];
  }
  [[nodiscard]] std::optional<Milestone> best_milestone() const;
};

// Lies in the journal's memory, which starts as zeros.
class Meter {
 public:
  // Times a wait of the main thread. On any other, or within another wait, it does nothing.
  class Wait {
   public:
    Wait(Meter& meter, const Awaited& awaited);
    Wait(const Wait&) = delete;
    Wait& operator=(const Wait&) = delete;
    ~Wait() { end(); }
    void end();

   private:
    pid_t thread_;
    std::atomic<std::uint64_t>* word_ = nullptr;
  };

  void claim(pid_t main_thread) { main_thread_.store(main_thread, std::memory_order_relaxed); }
  void count(const Milestone& milestone);
  void show_job_step(std::uint64_t step) { job_step_.store(step, std::memory_order_relaxed); }
  [[nodiscard]] Activity read() const;

 private:
  // Twice the total in nanoseconds. During a wait it is less twice the wait's start, and odd. So one load
  // gives a total that includes the wait so far.
  std::array<std::atomic<std::uint64_t>, 2> waited_;
  std::atomic<std::uint64_t> waiting_since_;
  std::array<std::atomic<std::uint64_t>, 3> counts_;
  std::array<std::atomic<std::uint64_t>, 3> counted_at_;
  std::atomic<std::uint64_t> job_step_;
  std::atomic<pid_t> main_thread_;
};

}  // namespace instep::journal
