// What the supervisor knows about one rank's process, apart from its calls.
#pragma once

#include <sys/types.h>

#include <optional>
#include <string>
#include <vector>

#include "instep/journal/protocol.hpp"
#include "instep/os/clock.hpp"

namespace instep::judge {

using journal::Rank;
using os::Duration;
using os::Time;

struct ThreadFacts {
  pid_t id = 0;
  std::vector<journal::Frame> stack;  // the innermost frame first
  bool blocked = false;               // on a lock, with no timeout
};

struct Ending {
  Time at;
  // Neither is set if the process vanished, and the kernel no longer shows how.
  std::optional<int> status;
  std::optional<int> signal;
  bool out_of_memory = false;
};

struct RankFacts {
  pid_t pid = 0;
  bool launched = false;  // by the supervisor, which therefore answers for its exit status
  journal::Interpreter interpreter;
  std::vector<std::string> files;  // the names behind journal::Site

  std::optional<journal::Raised> raised;
  Time raised_at;
  std::optional<journal::Site> exiting;
  std::optional<Ending> ending;
  std::int32_t held_thread = 0;  // waits for room in the journal
  Time held_since;
  journal::DataWait data_wait;

  // Sampled, and only while somebody waits.
  Time sampled_at = Time::min();
  Time last_progress = Time::min();
  Time last_debugged = Time::min();
  bool measured = false;  // two samples lie close enough together to tell `working`
  bool working = false;
  bool stopped = false;
  std::uint64_t resident_bytes = 0;
  std::int32_t crashed_thread = 0;
  std::vector<ThreadFacts> threads;   // its Python threads; empty if they could not be read
  std::vector<ThreadFacts> children;  // the main thread of each, under the child's pid
};

}  // namespace instep::judge
