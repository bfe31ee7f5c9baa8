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

// Ranks of other hosts may come to any other place.
bool on_loopback(const World& world) { return world.meeting_place.starts_with("tcp://127."); }

// An incomplete world, and those who wait in it.
struct Camp {
  const World* world;
  std::vector<Rank> ranks;
  std::size_t size = 0;
  pid_t parent = 0;  // of the first
};

// It has no ranks unless the world may still fill.
Camp camp_of(const World& world) {
  const auto seats = world.processes();
  Camp camp{.world = &world, .size = seats.size()};
  const bool may_fill = !world.settled && !world.is_shared() && !world.complete();
  for (Rank rank = 0; rank < std::ssize(seats) && may_fill; ++rank) {
    if (!world.joined(rank)) {
      continue;
    }
    if (!seats[rank] || seats[rank]->facts.ending) {
      return {.world = &world};
    }
    if (camp.ranks.empty()) {
      camp.parent = os::read_stat(seats[rank]->facts.pid).value_or(os::ProcessStat{}).parent;
    }
    camp.ranks.push_back(rank);
  }
  return camp;
}

// The camps that would have been one world with `own`, which is among them. The largest is first.
std::vector<Camp> camps_with(const Camp& own, std::span<const std::shared_ptr<World>> worlds) {
  std::vector<Camp> same_place;
  std::vector<Camp> siblings;
  std::vector<Rank> siblings_ranks;
  for (const auto& world : worlds) {
    const Camp camp = camp_of(*world);
    if (!camp.ranks.empty() && world->meeting_place == own.world->meeting_place) {
      same_place.push_back(camp);
    }
    if (!camp.ranks.empty() && camp.parent == own.parent && camp.size == own.size && on_loopback(*world)) {
      siblings.push_back(camp);
      std::ranges::copy(camp.ranks, std::back_inserter(siblings_ranks));
    }
  }
  // A sweep has many worlds too, but their ranks would not fill exactly one.
  const bool fill_one = on_loopback(*own.world) && siblings_ranks.size() == own.size &&
                        std::set(siblings_ranks.begin(), siblings_ranks.end()).size() == own.size;
  std::vector<Camp> camps = same_place.size() == 1 && fill_one ? siblings : same_place;
  std::ranges::sort(camps, {}, [](const Camp& camp) {
    return std::tuple(-std::ssize(camp.ranks), camp.ranks[0], camp.world->id);
  });
  return camps;
}

std::string hint_for_disagreement(const Camp& one, const Camp& other) {
  const auto both = [&](const std::string& first, const std::string& second) {
    return first + " for " + judge::name_ranks(one.ranks) + ", but " + second + " for " +
           judge::name_ranks(other.ranks) + ".";
  };
  if (one.world->meeting_place != other.world->meeting_place) {
    return "The address is " + both(one.world->meeting_place, other.world->meeting_place) +
           "\nChoose it once, before the ranks start.";
  }
  if (one.size != other.size) {
    return "The world size is " + both(std::to_string(one.size), std::to_string(other.size));
  }
  const auto twice = std::ranges::find_first_of(one.ranks, other.ranks);
  return twice == one.ranks.end() ? ""
                                  : "More than one process calls init_process_group as " +
                                        judge::name_ranks({*twice}) + ". Each needs a rank of its own.";
}

std::string hint_for_too_few(const World& world) {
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
  return judge::hint_for_absence(static_cast<int>(seats.size()), joined,
                                 static_cast<int>(std::max(spare, expected)));
}

}  // namespace

Absence explain_absence(const World& world, std::span<const std::shared_ptr<World>> worlds,
                        judge::Verdict& verdict, os::Time now) {
  if (verdict.kind != judge::Kind::absent || !verdict.hint.empty()) {
    return {};
  }
  const Camp own = camp_of(world);
  const std::vector<Camp> camps = own.ranks.empty() ? std::vector<Camp>{} : camps_with(own, worlds);
  if (camps.size() < 2) {
    verdict.hint = on_loopback(world) ? hint_for_too_few(world) : "";
    return {};
  }
  std::set<Rank> minority;
  if (camps[0].ranks.size() > camps[1].ranks.size()) {
    for (const Camp& camp : std::span(camps).subspan(1)) {
      minority.insert(camp.ranks.begin(), camp.ranks.end());
    }
  }
  verdict.culprits.assign(minority.begin(), minority.end());
  verdict.summary = "the ranks do not meet, since they disagree in init_process_group";
  verdict.hint = hint_for_disagreement(camps[0], camps[1]);
  // The others are missing only from this world's point of view.
  for (judge::RankLine& line : verdict.ranks) {
    const auto has_it = [&](const Camp& camp) { return std::ranges::count(camp.ranks, line.rank) != 0; };
    if (!has_it(own) && std::ranges::any_of(camps, has_it)) {
      line.doing = "waits elsewhere";
    }
  }
  // Gloo may let a camp through its set-up, and then its waits are no longer judged.
  const auto speaker = std::ranges::find_if(camps, [&](const Camp& camp) {
    constexpr judge::Policy kAnyWait{.stall_notice = {}, .stall_timeout = os::Duration{}};
    return camp.world == &world || camp.world->examine(kAnyWait, now).notice;
  });
  Absence absence{.told_by_another = speaker->world != &world};
  for (const auto& other : worlds) {
    if (other.get() != &world && std::ranges::count(camps, other.get(), &Camp::world) != 0) {
      absence.splinters.push_back(other.get());
    }
  }
  return absence;
}

}  // namespace instep::supervisor
