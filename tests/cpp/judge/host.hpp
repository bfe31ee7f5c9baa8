// The supervisor's side of one world, without processes: journals, facts, a ledger and a clock.
#pragma once

#include <deque>
#include <functional>
#include <vector>

#include "instep/judge/judge.hpp"

namespace instep::judge {

using journal::Lane;
using journal::Op;
using journal::Record;
using namespace std::chrono_literals;

inline constexpr GroupId kDefaultGroup{1};
inline constexpr auto kTurn = 50ms;
inline constexpr auto kGroupTimeout = 30min;

// Thread 0 is the main thread, whose id is the process's.
inline pid_t thread_id(Rank rank, int thread) { return 1000 + rank * 10 + thread; }

inline ThreadFacts in_script(pid_t id) { return {id, {{"train.py", "main", 99}}}; }

inline ThreadFacts joining(pid_t id) {
  return {id, {{"/lib/threading.py", "join", 1}, {"train.py", "main", 99}}, true};
}

class Host {
 public:
  explicit Host(int size, std::optional<Duration> timeout = kGroupTimeout)
      : ledger(size, kDefaultGroup, timeout), facts(size), journals_(size) {
    for (Rank rank = 0; rank < size; ++rank) {
      facts[rank] = {.pid = thread_id(rank, 0),
                     .launched = true,
                     .interpreter = {.library_folders = {"/lib/"}},
                     .files = {"train.py"}};
      known.push_back(&facts[rank]);
    }
  }
  Host(const Host&) = delete;
  Host& operator=(const Host&) = delete;

  Serial write(Rank rank, const Record& record) {
    Journal& own = journals_[rank];
    own.unread.push_back(record);
    return Serial{own.read + own.unread.size() - 1};
  }

  void drain(Rank rank) {
    for (Journal& own = journals_[rank]; !own.unread.empty(); own.unread.pop_front()) {
      const Record& record = own.unread.front();
      if (record.kind == Record::Kind::exiting) {
        facts[rank].exiting = record.site;
      } else {
        (ledger_of ? ledger_of(rank) : ledger).apply(rank, Serial{own.read}, record, now);
      }
      ++own.read;
      facts[rank].last_progress = now;
    }
  }

  void raise(Rank rank, journal::Raised::Cause cause, std::string type, std::string message = "") {
    drain(rank);
    facts[rank].raised = {cause, std::move(type), std::move(message), "", "", "train.py", 50};
    facts[rank].raised_at = now;
  }

  void end(Rank rank, std::optional<int> status, std::optional<int> signal = {}) {
    drain(rank);
    facts[rank].ending = {now, status, signal};
    facts[rank].threads.clear();
    facts[rank].working = false;
  }

  [[nodiscard]] Opinion examine() const { return judge::examine(ledger, known, policy, now); }

  Ledger ledger;
  std::function<Ledger&(Rank)> ledger_of;  // where the ranks are on several hosts
  std::vector<RankFacts> facts;
  std::vector<const RankFacts*> known;
  Policy policy;
  Time now{1h};

 private:
  struct Journal {
    std::deque<Record> unread;
    std::uint64_t read = 0;
  };

  std::vector<Journal> journals_;
};

}  // namespace instep::judge
