// What the event loop has to tell. Another thread does the writing, so that a stuck disk cannot stop the
// loop.
#pragma once

#include <condition_variable>
#include <deque>
#include <mutex>
#include <utility>

#include "instep/supervisor/survey.hpp"

namespace instep::supervisor {

using judge::RankDetail;

struct Event {
  enum class Kind {
    message,     // `text` is for the user
    warning,     // `about`
    notice,      // `about`
    verdict,     // `about` and `details`
    regrouped,   // the ranks of the last verdict have made a new group, and go on
    echo,        // `text` is the traceback of rank `number`, which only follows from another's fault
    note,        // a rank has `text` for the user, and an event of this `name` with these JSON `fields`
    hosts_note,  // likewise, but from the supervisor, about the job's hosts
    rank_ended,  // `text` says how rank `number` did
    restarting,  // attempt `number` will follow, and `text` says why
    launched,    // attempt `number` has the processes in `details`; `text` is "warm" or "cold"
    survey,      // `survey`
    ended,       // `number` is the exit status; `text` is "verdict" if the last group ended in one
  };

  Kind kind = Kind::message;
  std::string text;
  int number = 0;
  judge::Verdict about;
  std::vector<RankDetail> details;
  std::size_t dropped_before = 0;
  std::string name;
  std::string fields;
  Survey survey;
};

class EventQueue {
 public:
  // Past its limit it drops, and counts, all but the last event.
  void push(Event event) {
    const std::lock_guard lock(mutex_);
    if (events_.size() >= kLimit * (event.kind == Event::Kind::verdict ? 2 : 1) &&
        event.kind != Event::Kind::ended) {
      ++dropped_;
      return;
    }
    event.dropped_before = std::exchange(dropped_, 0);
    events_.push_back(std::move(event));
    ready_.notify_one();
  }

  Event pop() {
    std::unique_lock lock(mutex_);
    ready_.wait(lock, [&] { return !events_.empty(); });
    Event event = std::move(events_.front());
    events_.pop_front();
    return event;
  }

 private:
  static constexpr std::size_t kLimit = 1024;

  std::mutex mutex_;
  std::condition_variable ready_;
  std::deque<Event> events_;
  std::size_t dropped_ = 0;
};

}  // namespace instep::supervisor
