// What the kernel shows of other processes. Any of it may be missing, since they end at any time.
#pragma once

#include <sys/types.h>

#include <chrono>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

namespace instep::os {

struct ProcessStat {
  char state = '?';
  pid_t parent = 0;
  std::chrono::milliseconds cpu{};  // its own, and that of the children that it has waited for
  std::uint64_t resident_bytes = 0;
  int exit_status = 0;
};

std::optional<ProcessStat> read_stat(pid_t pid);

// Its words, each ended by a zero.
std::string command_line(pid_t pid);

struct Traffic {
  std::uint64_t read = 0;
  std::uint64_t written = 0;
};

// Bytes through read and write calls, whatever the kind of file.
Traffic read_traffic(pid_t pid);

struct Usage {
  std::chrono::milliseconds cpu{};
  std::uint64_t traffic = 0;
  bool operator==(const Usage&) const = default;
};

Usage usage_of(std::span<const pid_t> pids);

// Of main threads that are ready to run, with no core to run on.
struct Queueing {
  std::chrono::nanoseconds past{};  // a wait counts only once it has ended
  bool ready_now = false;
};

Queueing queueing_of(std::span<const pid_t> pids);

// Parents come before their children. The trees of `except` are left out.
std::vector<pid_t> descendants_of(pid_t pid, std::span<const pid_t> except = {});
bool descends_from(pid_t pid, pid_t ancestor);

std::vector<pid_t> threads_of(pid_t pid);
// Its arguments, each ended by a zero.
std::string command_line_of(pid_t pid);

// What a thread waits for with no timeout.
enum class Wait { other, private_lock, shared_lock, read, child };
Wait wait_of(pid_t pid, pid_t thread);
// Grows each time that the thread has run.
std::uint64_t wakings_of(pid_t pid, pid_t thread);

// Whether the thread waits, with no timeout, on a futex that only its own process can wake.
bool blocked_for_good(pid_t pid, pid_t thread);

// How many processes the kernel has killed for lack of memory in this process's cgroup.
std::optional<std::uint64_t> out_of_memory_kills();

// False unless all of `out` could be read.
bool read_memory(pid_t pid, std::uint64_t address, std::span<std::byte> out);

}  // namespace instep::os
