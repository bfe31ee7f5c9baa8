// A process that the supervisor started, or that has connected to it.
#pragma once

#include <map>
#include <memory>
#include <optional>

#include "instep/journal/journal.hpp"
#include "instep/supervisor/lingering.hpp"

namespace instep::supervisor {

class World;

struct Process {
  explicit Process(pid_t pid);

  // Reads the journal into the ledger of its world.
  void drain(os::Time now);
  // Reads its progress and its stacks from the kernel. `others` may know how to read its children.
  void sample(os::Time now, const std::map<pid_t, std::shared_ptr<Process>>& others);
  void sample_memory();
  [[nodiscard]] bool has_joined() const { return timeout.has_value(); }
  void end(std::optional<int> wait_status, os::Time now);

  judge::RankFacts facts;
  os::Descriptor handle;
  os::Descriptor socket;
  std::optional<journal::Reader> journal;
  std::optional<judge::Rank> launched_as;

  std::weak_ptr<World> world;  // the last that it joined
  judge::Rank rank = 0;
  std::optional<os::Duration> timeout;  // of that world; zero where the user chose it
  std::optional<Lingering> lingering;
  std::int32_t circle = 0;  // of its Jobs, if it has any
  journal::Reach reached = 0;

  // For surveys.
  os::Time connected_at = os::Clock::now();
  std::optional<journal::Activity> activity;
  journal::Record last_call;
  std::uint64_t calls = 0;
  std::uint64_t messages = 0;  // the sends and receives among them

 private:
  void measure(os::Usage usage, os::Queueing queueing, os::Time now);

  std::optional<os::Usage> usage_;
  std::chrono::nanoseconds queued_{};
  os::Time measured_at_;
  std::optional<std::uint64_t> memory_kills_;
};

}  // namespace instep::supervisor
