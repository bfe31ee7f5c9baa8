// What a rank and its loader's workers share, besides the rings.
#pragma once

#include <array>
#include <atomic>

#include "instep/journal/python_layout.h"
#include "instep/loader/ring.hpp"
#include "instep/os/bell.hpp"
#include "instep/os/shared_memory.hpp"

namespace instep::loader {

// Where a worker is, when not at a sample. A sample's position is not negative.
enum class Stage : std::int8_t { booting = -1, starting = -2, idle = -3, loading = -4, collating = -5 };

// One for all workers. The rank writes it.
struct Board {
  alignas(os::kCacheLine) os::Bell batch_ready;
  alignas(os::kCacheLine) pid_t rank;
  std::atomic<Ticket> first_wanted;  // earlier tasks are of a pass that was left
  std::atomic<bool> no_more_tasks;
  std::atomic<bool> dismissed;
};

// One for each worker, which writes it. It is only evidence, so it needs no ordering.
struct Desk {
  alignas(os::kCacheLine) os::Bell task_ready;
  alignas(os::kCacheLine) std::atomic<std::int64_t> position;
  std::atomic<Ticket> ticket;
  std::atomic<os::Time> last_progress;
  InstepPythonLayout interpreter;
  std::array<char, std::size_t{128} * 1024> last_words;  // its stack as text, ended by a zero
};

// The descriptors that a worker needs.
struct Contract {
  int board, desk, tasks, batches;
};

}  // namespace instep::loader
