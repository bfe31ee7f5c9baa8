#include "instep/supervisor/process.hpp"

#include <sys/wait.h>

#include <csignal>

#include "instep/os/process.hpp"
#include "instep/os/procfs.hpp"
#include "instep/supervisor/world.hpp"

namespace instep::supervisor {
namespace {

// Progress is more than this. A ticking logger, a polling loop and an idle loader worker use less.
constexpr double kWorkingCoreShare = 0.05;
constexpr double kWorkingBytesPerSecond = 64 * 1024;
// On an overloaded machine, work may get less than that. It then waits for a core nearly all the time.
constexpr double kStarvedShare = 0.8;
// The kernel counts CPU time in ticks of 10 ms; and an old sample says nothing about the present.
constexpr std::chrono::milliseconds kShortestMeasure{100};
constexpr std::chrono::seconds kLongestMeasure{3};
constexpr std::size_t kMaxChildStacks = 32;

std::vector<judge::ThreadFacts> read_threads(pid_t pid, const journal::Interpreter& interpreter) {
  const journal::FrameReader reader(interpreter.layout, pid);
  std::vector<judge::ThreadFacts> threads;
  for (const auto& thread : reader.threads()) {
    threads.push_back({thread.id, reader.stack(thread.state), os::blocked_for_good(pid, thread.id)});
  }
  // The list has the newest thread first.
  std::ranges::reverse(threads);
  return threads;
}

}  // namespace

Process::Process(pid_t pid)
    : facts{.pid = pid}, handle(os::open_process(pid)), memory_kills_(os::out_of_memory_kills()) {}

void Process::drain(os::Time now) {
  if (!journal) {
    return;
  }
  const std::shared_ptr<World> joined = world.lock();
  const bool moved = journal->drain(facts.files, [&](journal::Serial serial, const journal::Record& record) {
    if (record.kind == journal::Record::Kind::call) {
      last_call = record;
      ++calls;
      messages += record.call.point_to_point() ? 1 : 0;
    }
    if (record.kind == journal::Record::Kind::exiting) {
      facts.exiting = record.site;
    } else if (joined) {
      joined->apply(rank, serial, record, now);
    }
  });
  reached = journal->reach();
  activity = journal->activity();
  facts.data_wait = journal->data_wait();
  facts.last_progress = moved ? now : facts.last_progress;
  journal->hold_calls(joined && joined->must_hold(rank));
  if (const std::int32_t held = journal->held_thread(); held != facts.held_thread || moved) {
    facts.held_thread = held;
    facts.held_since = now;
  }
  if (facts.crashed_thread == 0 && journal->crashed_thread() != 0) {
    facts.crashed_thread = journal->crashed_thread();
    facts.threads = read_threads(facts.pid, facts.interpreter);
    journal->acknowledge_crash();
  }
}

void Process::sample(os::Time now, const std::map<pid_t, std::shared_ptr<Process>>& others) {
  const auto stat = facts.ending || facts.crashed_thread != 0 ? std::nullopt : os::read_stat(facts.pid);
  if (!stat) {
    return;
  }
  facts.sampled_at = now;
  facts.stopped = stat->state == 'T' || stat->state == 't';
  facts.threads = read_threads(facts.pid, facts.interpreter);
  facts.last_debugged = judge::in_debugger(facts) ? now : facts.last_debugged;
  facts.children.clear();

  std::vector<pid_t> tree = os::descendants_of(facts.pid);
  // However many children there are, the stack that matters is read.
  std::stable_partition(tree.begin(), tree.end(),
                        [&](pid_t child) { return child == facts.data_wait.worker; });
  for (const pid_t child : std::span(tree).first(std::min(tree.size(), kMaxChildStacks))) {
    // A forked child keeps its parent's addresses.
    const auto known = others.find(child);
    const auto threads =
        read_threads(child, (known == others.end() ? *this : *known->second).facts.interpreter);
    if (!threads.empty()) {
      facts.children.push_back({child, threads[0].stack});
    }
  }
  tree.push_back(facts.pid);
  measure(os::usage_of(tree), os::queueing_of(tree), now);
}

void Process::measure(os::Usage usage, os::Queueing queueing, os::Time now) {
  if (usage_ && now - measured_at_ < kShortestMeasure) {
    return;
  }
  facts.measured = usage_ && now - measured_at_ <= kLongestMeasure;
  facts.working = false;
  if (usage_ && facts.measured) {
    const std::chrono::duration<double> span = now - measured_at_;
    const double bytes = static_cast<double>(usage.traffic) - static_cast<double>(usage_->traffic);
    const auto queued = queueing.past - queued_;
    const bool starved = queued > span * kStarvedShare || (queueing.ready_now && queued.count() == 0);
    facts.working = usage.cpu - usage_->cpu > span * kWorkingCoreShare ||
                    bytes > span.count() * kWorkingBytesPerSecond || starved;
  }
  facts.last_progress = facts.working ? now : facts.last_progress;
  usage_ = usage;
  queued_ = queueing.past;
  measured_at_ = now;
}

void Process::sample_memory() {
  if (const auto stat = os::read_stat(facts.pid); stat && stat->resident_bytes > 0) {
    facts.resident_bytes = stat->resident_bytes;
  }
}

void Process::end(std::optional<int> wait_status, os::Time now) {
  drain(now);
  judge::Ending& ending = facts.ending.emplace(judge::Ending{.at = now});
  if (wait_status && WIFSIGNALED(*wait_status)) {
    ending.signal = WTERMSIG(*wait_status);
  } else if (wait_status) {
    ending.status = WEXITSTATUS(*wait_status);
  }
  ending.out_of_memory =
      ending.signal == SIGKILL && memory_kills_ && os::out_of_memory_kills() > memory_kills_;
  facts.stopped = facts.working = false;
  facts.held_thread = 0;
  if (facts.crashed_thread == 0) {
    facts.threads.clear();
    facts.children.clear();
  }
  if (const auto joined = world.lock()) {
    joined->depart(rank);
  }
  handle.close();
  socket.close();
  journal.reset();
}

}  // namespace instep::supervisor
