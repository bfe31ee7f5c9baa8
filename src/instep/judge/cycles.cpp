// Ranks that wait for each other.

#include "instep/judge/hints.hpp"

namespace instep::judge {
namespace {

// A program may catch a timeout that is shorter than this, and carry on.
constexpr std::chrono::minutes kShortTimeout{1};

// Threads of well-known libraries, which wake now and then but never communicate.
constexpr auto kBystanders = std::to_array<std::string_view>({
    "instep/rank/_bulletin.py",
    "tqdm/_monitor.py",
    "rich/live.py",
    "multiprocessing/queues.py",
    "multiprocessing/resource_sharer.py",
    "utils/data/_utils/pin_memory.py",
    "tensorboard/summary/writer/event_file_writer.py",
    "_inductor/compile_worker/subproc_pool.py",
    "_inductor/compile_worker/timer.py",
    "fabric/strategies/launchers/subprocess_script.py",
});

bool blocks(const Scene& scene, const Need& need, bool asleep_only) {
  return scene.stands(need) && !need.missing.empty() && (need.asleep || !asleep_only);
}

// The waits that need the same ranks.
struct Waiters {
  const Need* first = nullptr;
  std::vector<Rank> ranks;
  std::ptrdiff_t stuck = 0;  // of the ranks that they need
};

// Frees each rank that has a wait which free ranks can end.
void free_ranks(const Scene& scene, bool asleep_only, std::set<Rank>& stuck) {
  std::map<RankList::Identity, Waiters> by_list;
  for (const Need& need : scene.needs) {
    if (stuck.contains(need.rank) && scene.stands(need) && (need.asleep || !asleep_only)) {
      by_list.try_emplace(need.missing.identity(), Waiters{&need}).first->second.ranks.push_back(need.rank);
    }
  }
  std::vector<std::vector<Waiters*>> needed_by(scene.ledger.size());
  std::vector<Waiters*> ended;
  const auto may_send = [&](const Waiters& waiters, Rank rank) {
    return waiters.first->any_one_will_do() && !scene.departure(*waiters.first->group, rank);
  };
  for (auto& [list, waiters] : by_list) {
    bool has_sender = false;
    for (const Rank rank : waiters.first->missing) {
      if (stuck.contains(rank)) {
        ++waiters.stuck;
        needed_by[rank].push_back(&waiters);
      } else {
        has_sender |= may_send(waiters, rank);
      }
    }
    if (waiters.stuck == 0 || has_sender) {
      ended.push_back(&waiters);
    }
  }
  while (!ended.empty()) {
    const std::vector<Rank> freed = std::exchange(ended.back()->ranks, {});
    ended.pop_back();
    for (const Rank rank : freed) {
      stuck.erase(rank);
      for (Waiters* waiters : std::exchange(needed_by[rank], {})) {
        if (--waiters->stuck == 0 || may_send(*waiters, rank)) {
          ended.push_back(waiters);
        }
      }
    }
  }
}

// The ranks of the cycles, without those that only wait for them.
std::set<Rank> stuck_ranks(const Scene& scene, bool asleep_only) {
  std::set<Rank> stuck;
  for (const Need& need : scene.needs) {
    if (blocks(scene, need, asleep_only)) {
      stuck.insert(need.rank);
    }
  }
  free_ranks(scene, asleep_only, stuck);
  for (bool changed = !stuck.empty(); changed;) {
    std::vector<bool> awaited(scene.ledger.size());
    std::set<RankList::Identity> seen;
    for (const Need& need : scene.needs) {
      if (stuck.contains(need.rank) && blocks(scene, need, asleep_only) &&
          seen.insert(need.missing.identity()).second) {
        std::ranges::for_each(need.missing, [&](Rank rank) { awaited[rank] = true; });
      }
    }
    changed = std::erase_if(stuck, [&](Rank rank) { return !awaited[rank]; }) != 0;
  }
  return stuck;
}

// A callback on a collective's future may make calls, and needs no Python thread until it runs.
bool has_collective_under_way(const Scene& scene, const std::set<Rank>& stuck, Rank rank) {
  for (const auto& known : scene.ledger.groups()) {
    const Group& group = known.second;
    const auto place = group.places.find(rank);
    const Group::Lane& lane = group.lanes[static_cast<std::size_t>(journal::Lane::cpu)];
    if (place == group.places.end()) {
      continue;
    }
    const std::deque<Entry>& open = lane.open[place->second];
    const auto first = std::ranges::find(open, true, &Entry::future_taken);
    if (first != open.end() && std::ranges::none_of(scene.missing_for(group, *first), [&](Rank other) {
          return stuck.contains(other) || scene.departure(group, other);
        })) {
      return true;
    }
  }
  return false;
}

bool could_still_call(const Scene& scene, Rank rank, const ThreadFacts& thread) {
  const bool waits = std::ranges::any_of(
      scene.needs_of(rank), [&](const Need* need) { return need->thread == thread.id && need->asleep; });
  if (waits || thread.stack.empty()) {
    return false;
  }
  const bool runs_users_code = std::ranges::any_of(thread.stack, [&](const journal::Frame& frame) {
    return scene.facts(rank)->interpreter.is_users(frame.file);
  });
  if (!runs_users_code &&
      std::ranges::any_of(kBystanders, [&](std::string_view file) { return has_frame(thread, file); })) {
    return false;
  }
  // Only another Python thread ends these waits. Native code may end any other.
  const journal::Frame& top = thread.stack[0];
  return !thread.blocked ||
         !(top.file.ends_with("/threading.py") || top.file.ends_with("concurrent/futures/thread.py"));
}

// Why the cycle may yet dissolve, or nothing.
std::string doubt_about(const Scene& scene, const std::set<Rank>& stuck, Time since) {
  for (const Need& need : scene.needs) {
    if (stuck.contains(need.rank) && need.timeout && *need.timeout < kShortTimeout) {
      return "The wait of " + name_ranks({need.rank}) + " has a timeout, which the program may catch.";
    }
  }
  for (const Rank rank : stuck) {
    const RankFacts& facts = *scene.facts(rank);
    if (facts.threads.empty() || facts.sampled_at < since) {
      return "The threads of " + name_ranks({rank}) +
             " cannot be read, and one of them may still make the call.";
    }
    if (std::ranges::any_of(facts.threads, [&](const ThreadFacts& thread) {
          return could_still_call(scene, rank, thread);
        })) {
      return "Another thread of " + name_ranks({rank}) + " may still make the call.";
    }
    if (has_collective_under_way(scene, stuck, rank)) {
      return "A callback of " + name_ranks({rank}) + " may still make the call.";
    }
  }
  return "";
}

template <typename Key>
std::vector<Rank> minority_by(const std::vector<Rank>& ranks, Key key_of) {
  std::map<decltype(key_of(0)), std::vector<Rank>> camps;
  for (const Rank rank : ranks) {
    camps[key_of(rank)].push_back(rank);
  }
  std::vector<std::vector<Rank>> sides;
  std::ranges::transform(camps, std::back_inserter(sides), [](const auto& camp) { return camp.second; });
  return minority_of(sides);
}

const Need& wait_of(const Scene& scene, Rank rank, bool asleep) {
  return **std::ranges::find_if(scene.needs_of(rank),
                                [&](const Need* need) { return blocks(scene, *need, asleep); });
}

// If one rank is wrong, every cycle passes through it. So a rank is named when that holds for it alone.
// Mere numbers show nothing: the rank that skipped a send waits in the next barrier with the majority.
std::vector<Rank> culprits_of(const Scene& scene, const std::set<Rank>& stuck, bool asleep) {
  const auto is_stuck = [&](Rank rank) { return stuck.contains(rank); };
  std::set<Rank> suspects;
  std::set<RankList::Identity> seen;
  for (const Need& need : scene.needs) {
    if (!is_stuck(need.rank) || !blocks(scene, need, asleep)) {
      continue;
    }
    if (need.any_one_will_do()) {
      return {};
    }
    if (seen.insert(need.missing.identity()).second && std::ranges::count_if(need.missing, is_stuck) == 1) {
      suspects.insert(*std::ranges::find_if(need.missing, is_stuck));
    }
  }
  std::vector<Rank> culprits;
  for (const Rank suspect : suspects) {
    std::set<Rank> rest = stuck;
    rest.erase(suspect);
    free_ranks(scene, asleep, rest);
    if (rest.empty() && !culprits.empty()) {
      return {};
    }
    if (rest.empty()) {
      culprits.push_back(suspect);
    }
  }
  // Where all of them belong in each of the calls, it is a mismatch like any other.
  std::set<const Group*> checked;
  const auto needs_all = [&](Rank rank) {
    const Need& need = wait_of(scene, rank, asleep);
    return need.entry->number != 0 &&
           (!checked.insert(need.group).second ||
            std::ranges::all_of(stuck, [&](Rank other) { return need.group->places.contains(other); }));
  };
  if (!culprits.empty() || !std::ranges::all_of(stuck, needs_all)) {
    return culprits;
  }
  return minority_by({stuck.begin(), stuck.end()}, [&](Rank rank) {
    const Entry& entry = *wait_of(scene, rank, asleep).entry;
    return std::tuple(entry.record.group, entry.record.lane, entry.number);
  });
}

// The minority in the first new_group in which any two ranks differ.
std::vector<Rank> first_to_differ(const Scene& scene) {
  const auto made = [&](Rank rank) -> const auto& { return scene.ledger.rank(rank).groups_made; };
  for (std::size_t call = 0;; ++call) {
    std::vector<Rank> callers;
    std::ranges::copy_if(scene.ledger.default_group().members, std::back_inserter(callers),
                         [&](Rank rank) { return call < made(rank).size(); });
    if (callers.empty()) {
      return {};
    }
    if (std::ranges::any_of(callers, [&](Rank rank) { return made(rank)[call] != made(callers[0])[call]; })) {
      return minority_by(callers, [&](Rank rank) { return made(rank)[call]; });
    }
  }
}

void explain(const Scene& scene, const std::set<Rank>& stuck, bool asleep, Verdict& verdict) {
  const auto count = [&](journal::Op op) {
    return std::ranges::count_if(
        stuck, [&](Rank rank) { return wait_of(scene, rank, asleep).entry->record.call.op == op; });
  };
  verdict.culprits = culprits_of(scene, stuck, asleep);
  if (count(journal::Op::new_group) > 0) {
    verdict.hint = "Every rank must call new_group for every group, its own or not, in the same order.";
    if (verdict.culprits.empty()) {
      verdict.culprits = first_to_differ(scene);
    }
    return;
  }
  std::set<journal::Origin> origins;
  for (const Rank rank : stuck) {
    origins.insert(wait_of(scene, rank, asleep).entry->record.origin);
  }
  verdict.hint = with_rules("", origins);
  if (verdict.hint.empty() && count(journal::Op::send) == std::ssize(stuck)) {
    verdict.hint =
        "A send waits for its recv, and every one of these ranks sends first. Use isend, or "
        "batch_isend_irecv.";
  }
}

}  // namespace

std::optional<Cycle> find_cycle(const Scene& scene) {
  std::set<Rank> stuck = stuck_ranks(scene, true);
  const bool asleep = !stuck.empty();
  if (!asleep && (stuck = stuck_ranks(scene, false)).empty()) {
    return std::nullopt;
  }
  Time since = Time::min();
  std::set<Rank> held_up;  // in the main thread, or on the device's stream
  bool stream_waits = false;
  for (const Need& need : scene.needs) {
    if (stuck.contains(need.rank) && scene.stands(need)) {
      since = std::max(since, need.since);
      const bool on_stream = need.on_device && need.group->unfinished.at(need.rank).record.blocking;
      stream_waits |= on_stream;
      if (on_stream || (need.asleep && need.thread == scene.facts(need.rank)->pid)) {
        held_up.insert(need.rank);
      }
    }
  }
  const std::vector<Rank> ranks(stuck.begin(), stuck.end());
  Verdict verdict{.kind = Kind::mismatch,
                  .summary = agree(ranks, "waits for itself", "wait for each other"),
                  .ranks = scene.lines()};
  explain(scene, stuck, asleep, verdict);
  const std::string doubt = asleep ? doubt_about(scene, stuck, since)
                                   : "These calls may still be running ahead of their ranks' waits.";
  verdict.hint += (verdict.hint.empty() || doubt.empty() ? "" : "\n") + doubt;
  // Threads that only listen, beside main threads that work, are no cause for alarm.
  return Cycle{.finding = {verdict, since + kGrace},
               .proof = doubt.empty(),
               .suspicious = (asleep || stream_waits) && held_up == stuck};
}

}  // namespace instep::judge
