#include "instep/supervisor/absence.hpp"

#include <unistd.h>

#include "instep/os/procfs.hpp"

namespace instep::supervisor {
namespace {

bool only_serves(pid_t pid) {
  const std::string command = os::command_line(pid);
  return command.find("/instep-store") != std::string::npos ||
         command.find("from multiprocessing.resource_tracker import") != std::string::npos;
}

}  // namespace

void explain_absence(const World& world, judge::Verdict& verdict) {
  // Ranks of other hosts may come to any other place.
  if (verdict.kind != judge::Kind::absent || !verdict.hint.empty() ||
      !world.meeting_place.starts_with("tcp://127.")) {
    return;
  }
  const auto seats = world.processes();
  std::set<pid_t> joined_or_above;
  int joined = 0;
  for (Rank rank = 0; rank < std::ssize(seats); ++rank) {
    joined += world.joined(rank) ? 1 : 0;
    pid_t pid = world.joined(rank) && seats[rank] ? seats[rank]->facts.pid : 0;
    while (pid > 0 && joined_or_above.insert(pid).second) {
      pid = os::read_stat(pid).value_or(os::ProcessStat{}).parent;
    }
  }
  const auto spare = std::ranges::count_if(os::descendants_of(getpid()), [&](pid_t pid) {
    return !joined_or_above.contains(pid) && !only_serves(pid);
  });
  // The process of a seat that is still empty was started, even if it has ended since.
  const auto expected =
      std::ranges::count_if(seats, [](const auto& seat) { return seat != nullptr; }) - joined;
  verdict.hint = judge::hint_for_absence(static_cast<int>(seats.size()), joined,
                                         static_cast<int>(std::max(spare, expected)));
}

}  // namespace instep::supervisor
