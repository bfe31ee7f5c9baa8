// Ranks that wait for each other.

#include "instep/judge/scene.hpp"

namespace instep::judge {
namespace {

// A program may catch a timeout that is shorter than this, and carry on.
constexpr std::chrono::minutes kShortTimeout{1};

// Threads of well-known libraries, which wake now and then but never communicate.
constexpr auto kBystanders = std::to_array<std::string_view>({
    "tqdm/_monitor.py",
    "rich/live.py",
    "multiprocessing/queues.py",
    "multiprocessing/resource_sharer.py",
    "utils/data/_utils/pin_memory.py",
    "tensorboard/summary/writer/event_file_writer.py",
    "_inductor/compile_worker/subproc_pool.py",
    "_inductor/compile_worker/timer.py",
});

bool blocks(const Scene& scene, const Need& need, bool asleep_only) {
  return !need.failed && !need.missing.empty() && !scene.ended(need.rank) && (need.asleep || !asleep_only);
}

// Starts from all who wait, and frees each rank that has a wait which free ranks can end.
std::set<Rank> stuck_ranks(const Scene& scene, bool asleep_only) {
  std::set<Rank> stuck;
  for (const Need& need : scene.needs) {
    if (blocks(scene, need, asleep_only)) {
      stuck.insert(need.rank);
    }
  }
  const auto is_free = [&](Rank rank) { return !stuck.contains(rank); };
  for (bool changed = true; changed;) {
    changed = false;
    for (const Need& need : scene.needs) {
      if (!need.failed && (need.asleep || !asleep_only) &&
          (need.any_one_will_do() && !need.missing.empty() ? std::ranges::any_of(need.missing, is_free)
                                                           : std::ranges::all_of(need.missing, is_free))) {
        changed |= stuck.erase(need.rank) > 0;
      }
    }
  }
  return stuck;
}

bool could_still_call(const Scene& scene, Rank rank, const ThreadFacts& thread) {
  const bool waits = std::ranges::any_of(scene.needs, [&](const Need& need) {
    return need.rank == rank && need.thread == thread.id && need.asleep;
  });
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

void explain(const Scene& scene, const std::vector<Rank>& ranks, Verdict& verdict) {
  const auto call_of = [&](Rank rank) {
    const auto need = std::ranges::find_if(
        scene.needs, [&](const Need& n) { return n.rank == rank && blocks(scene, n, false); });
    return need->entry;
  };
  const auto count = [&](journal::Op op) {
    return std::ranges::count_if(ranks, [&](Rank rank) { return call_of(rank)->record.call.op == op; });
  };
  const auto made = [&](Rank rank) -> const auto& { return scene.ledger.rank(rank).groups_made; };
  if (count(journal::Op::new_group) > 0) {
    verdict.hint = "Every rank must call new_group for every group, its own or not, in the same order.";
    // The first call in which any two ranks differ, among those who got that far.
    for (std::size_t call = 0; verdict.culprits.empty(); ++call) {
      std::vector<Rank> callers;
      std::ranges::copy_if(scene.ledger.default_group().members, std::back_inserter(callers),
                           [&](Rank rank) { return call < made(rank).size(); });
      if (callers.empty()) {
        verdict.culprits =
            minority_by(scene.ledger.default_group().members, [&](Rank rank) { return made(rank).size(); });
        return;
      }
      if (std::ranges::any_of(callers,
                              [&](Rank rank) { return made(rank)[call] != made(callers[0])[call]; })) {
        verdict.culprits = minority_by(callers, [&](Rank rank) { return made(rank)[call]; });
        return;
      }
    }
  }
  verdict.culprits = minority_by(ranks, [&](Rank rank) {
    const Entry& entry = *call_of(rank);
    return std::tuple(entry.record.group, entry.record.lane, entry.number, entry.number == 0 ? rank : 0);
  });
  if (count(journal::Op::send) == std::ssize(ranks)) {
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
  std::set<Rank> main_thread_waits;
  for (const Need& need : scene.needs) {
    if (stuck.contains(need.rank)) {
      since = std::max(since, need.since);
      if (need.thread == scene.facts(need.rank)->pid) {
        main_thread_waits.insert(need.rank);
      }
    }
  }
  const std::vector<Rank> ranks(stuck.begin(), stuck.end());
  Verdict verdict{.kind = Kind::mismatch,
                  .summary = agree(ranks, "waits for itself", "wait for each other"),
                  .ranks = scene.lines()};
  explain(scene, ranks, verdict);
  const std::string doubt = asleep ? doubt_about(scene, stuck, since)
                                   : "These calls may still be running ahead of their ranks' waits.";
  verdict.hint += (verdict.hint.empty() || doubt.empty() ? "" : "\n") + doubt;
  // Threads that only listen, beside main threads that work, are no cause for alarm.
  return Cycle{.finding = {verdict, since + kGrace},
               .proof = doubt.empty(),
               .suspicious = asleep && main_thread_waits == stuck};
}

}  // namespace instep::judge
