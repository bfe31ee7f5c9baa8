#include "instep/supervisor/lingering.hpp"

#include <algorithm>
#include <csignal>

#include "instep/os/process.hpp"
#include "instep/os/procfs.hpp"

namespace instep::supervisor {
namespace {

using judge::ThreadFacts;
using os::Wait;

constexpr std::chrono::milliseconds kBetweenLooks{250};
constexpr std::chrono::seconds kIdleTime{3};

const ThreadFacts* find(const std::vector<ThreadFacts>& all, pid_t id) {
  const auto found = std::ranges::find(all, id, &ThreadFacts::id);
  return found == all.end() ? nullptr : &*found;
}

bool is_in(const ThreadFacts* thread, std::string_view folder) {
  return thread != nullptr && !thread->stack.empty() &&
         thread->stack[0].file.find(folder) != std::string::npos;
}

// A read may be anything, such as a download. In multiprocessing it is a queue's.
bool on_lock_or_queue(Wait wait, const ThreadFacts* thread) {
  return wait == Wait::private_lock ||
         ((wait == Wait::shared_lock || wait == Wait::read) && is_in(thread, "/multiprocessing/"));
}

// How often each thread of the holders has woken. Nothing unless all of them wait on a lock or a queue.
std::optional<std::map<pid_t, std::uint64_t>> read_wakings(const judge::RankFacts& facts,
                                                           const journal::Held& held) {
  std::map<pid_t, std::uint64_t> wakings;
  const auto blocked = [&](pid_t pid, pid_t thread, const ThreadFacts* known) {
    wakings[thread] = os::wakings_of(pid, thread);
    return on_lock_or_queue(os::wait_of(pid, thread), known);
  };
  const auto thread_is_blocked = [&](pid_t thread) {
    return blocked(facts.pid, thread, find(facts.threads, thread));
  };
  const auto child_is_blocked = [&](pid_t child) {
    const std::vector<pid_t> threads = os::threads_of(child);
    return !threads.empty() && os::descendants_of(child).empty() &&
           std::ranges::all_of(
               threads, [&](pid_t thread) { return blocked(child, thread, find(facts.children, thread)); });
  };
  return std::ranges::all_of(held.threads, thread_is_blocked) &&
                 std::ranges::all_of(held.children, child_is_blocked)
             ? std::optional(wakings)
             : std::nullopt;
}

judge::RankLine line_of(judge::Rank rank, std::string doing, const judge::RankFacts& facts,
                        const ThreadFacts* thread) {
  const journal::Frame* frame = thread == nullptr ? nullptr : facts.interpreter.users_frame(thread->stack);
  if (frame == nullptr && thread != nullptr && !thread->stack.empty()) {
    frame = thread->stack.data();
  }
  return frame == nullptr ? judge::RankLine{rank, std::move(doing)}
                          : judge::RankLine{rank, std::move(doing), frame->file, frame->line};
}

}  // namespace

bool Lingering::look_is_due(os::Time now) {
  const bool due = now - looked_at_ >= kBetweenLooks;
  looked_at_ = due ? now : looked_at_;
  return due;
}

os::Duration Lingering::idle_time(const judge::RankFacts& facts, os::Time now) const {
  return now - std::max({returned_, facts.last_progress, facts.last_debugged});
}

Lingering::Advice Lingering::advise(const judge::RankFacts& facts, os::Duration notice, os::Duration timeout,
                                    os::Time now) {
  const os::Duration idle = idle_time(facts, now);
  if (timeout > os::Duration::zero() && idle >= timeout) {
    return Advice::stop;
  }
  return idle >= notice && !std::exchange(noticed_, true) ? Advice::notice : Advice::wait;
}

judge::Verdict Lingering::describe_stall(judge::Rank rank, const judge::RankFacts& facts,
                                         os::Time now) const {
  const auto seconds = std::chrono::duration_cast<std::chrono::seconds>(idle_time(facts, now));
  judge::Verdict verdict{
      .kind = judge::Kind::stalled,
      .culprits = {rank},
      .summary = judge::name_ranks({rank}) +
                 " does not end; its main function has returned, and it has been idle for " +
                 std::to_string(seconds.count()) + " s",
      .hint = "Stop its threads and child processes before the main function returns."};
  // The user's own line says most. A main thread that only joins the others has none.
  const ThreadFacts* shown = find(facts.threads, facts.pid);
  std::string doing = "is shutting down";
  for (const auto* all : {&facts.children, &facts.threads}) {
    const auto users = std::ranges::find_if(*all, [&](const ThreadFacts& thread) {
      return facts.interpreter.users_frame(thread.stack) != nullptr;
    });
    if (users != all->end()) {
      shown = &*users;
      doing = users->id == facts.pid  ? "runs an exit handler"
              : all == &facts.threads ? "has a thread"
                                      : "has a child";
    }
  }
  verdict.ranks = {line_of(rank, doing, facts, shown)};
  return verdict;
}

void Lingering::ask_for_holders(const judge::RankFacts& facts) {
  const Wait wait = os::wait_of(facts.pid, facts.pid);
  if (!facts.working && !facts.exiting && (wait == Wait::private_lock || wait == Wait::child)) {
    // By default this signal is ignored, so it does no harm once Python has dropped its handlers.
    os::signal_main_thread(facts.pid, SIGURG);
  }
}

std::optional<judge::Verdict> Lingering::consider(judge::Rank rank, const judge::RankFacts& facts,
                                                  const journal::Held& held, os::Time now) {
  const auto wakings = read_wakings(facts, held);
  if (!wakings || *wakings != wakings_ || last_waking_ < returned_) {
    wakings_ = wakings.value_or(decltype(wakings_){});
    last_waking_ = now;
    return std::nullopt;
  }
  if (now - last_waking_ < kIdleTime || idle_time(facts, now) < kIdleTime) {
    return std::nullopt;
  }
  judge::Verdict about{
      .summary = judge::name_ranks({rank}) + " has finished, but would wait for ever, so instep ends it",
      .hint = "Stop its threads and child processes before the main function returns."};
  auto name = held.names.begin();
  for (const auto& [ids, known] :
       {std::pair{&held.threads, &facts.threads}, {&held.children, &facts.children}}) {
    for (auto id = ids->begin(); id != ids->end() && name != held.names.end(); ++id, ++name) {
      about.ranks.push_back(line_of(rank, *name + " is blocked", facts, find(*known, *id)));
    }
  }
  if (about.ranks.empty()) {
    about.ranks.push_back(line_of(rank, "an exit handler is blocked", facts, find(facts.threads, facts.pid)));
  }
  return about;
}

}  // namespace instep::supervisor
