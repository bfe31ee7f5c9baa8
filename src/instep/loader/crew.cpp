#include "instep/loader/crew.hpp"

#include <stdexcept>

namespace instep::loader {
namespace {

constexpr std::chrono::milliseconds kLookEvery{20};
// A worker that is not forked imports torch first, which is not the dataset's fault.
constexpr std::chrono::minutes kShortestBootTimeout{2};

}  // namespace

Crew::Crew(int workers, int depth, bool in_order, os::Duration timeout)
    : schedule_(workers, depth, in_order), timeout_(timeout), links_(workers), blames_(workers) {
  board().rank = getpid();
}

Crew::Link& Crew::link(int worker) const {
  if (!links_.at(worker)) {
    throw std::runtime_error("the loader's workers have been shut down");
  }
  return *links_[worker];
}

Contract Crew::hire(int worker) {
  unlink(worker);
  Link& hired = *(links_.at(worker) = std::make_unique<Link>());
  hired.desk.position = static_cast<int>(Stage::booting);
  for (Task& task : schedule_.tasks(worker)) {
    send(worker, task);
  }
  return {board_memory_.get(), hired.desk_memory.get(), hired.tasks->descriptor(),
          hired.batches->descriptor()};
}

void Crew::started(int worker) { link(worker).desk_memory.close(); }

void Crew::begin_pass(int turn) {
  schedule_.begin(turn);
  board().first_wanted = schedule_.next_ticket();
  std::ranges::fill(blames_, Blame{});
}

void Crew::send(int worker, Task& task) {
  task.sent_at = os::Clock::now();
  if (links_[worker]) {
    links_[worker]->tasks->send(task.ticket, task.bytes);
    links_[worker]->desk.task_ready.ring();
  }
}

void Crew::submit(std::int64_t number, std::string bytes) {
  const int worker = schedule_.vacancy().value();
  send(worker, schedule_.assign(worker, number, std::move(bytes)));
}

void Crew::finish_tasks() {
  board().no_more_tasks = true;
  ring_all();
}

bool Crew::has_delivered(int worker) {
  if (!links_.at(worker)) {
    return false;
  }
  std::deque<Message>& arrived = links_[worker]->arrived;
  links_[worker]->batches->receive(arrived);
  while (!arrived.empty() && arrived.front().ticket < schedule_.tasks(worker).at(0).ticket) {
    arrived.pop_front();
  }
  return !arrived.empty();
}

std::optional<int> Crew::ready_worker() {
  for (const int worker : schedule_.awaited()) {
    if (has_delivered(worker)) {
      return worker;
    }
  }
  return std::nullopt;
}

std::optional<Delivery> Crew::peek() {
  const std::optional<int> worker = ready_worker();
  if (!worker) {
    return std::nullopt;
  }
  return Delivery{*worker, schedule_.tasks(*worker).front().number, link(*worker).arrived.front()};
}

std::optional<Delivery> Crew::take(Sleep sleep) {
  const os::Time now = os::Clock::now();
  // Out of order, the other workers' batches would hide that one has died.
  if (now >= next_look_ && schedule_.awaited().size() > 1) {
    next_look_ = now + kLookEvery;
    return std::nullopt;
  }
  std::optional<int> worker = ready_worker();
  while (!worker && !schedule_.awaited().empty() && os::Clock::now() < now + kLookEvery) {
    const os::Bell::Ticket armed = board().batch_ready.arm();
    if (!(worker = ready_worker())) {
      sleep(board().batch_ready, armed, now + kLookEvery);
      worker = ready_worker();
    }
  }
  if (!worker) {
    return std::nullopt;
  }
  std::deque<Message>& arrived = link(*worker).arrived;
  Delivery delivery{*worker, schedule_.tasks(*worker).front().number, std::move(arrived.front())};
  arrived.pop_front();
  schedule_.finish(*worker);
  blames_[*worker] = {};
  return delivery;
}

bool Crew::is_overdue(int worker) const {
  const Desk& desk = link(worker).desk;
  const bool boots = desk.position == static_cast<int>(Stage::booting);
  const os::Time since = std::max(schedule_.tasks(worker).at(0).sent_at, desk.last_progress.load());
  const os::Duration limit = boots ? std::max<os::Duration>(timeout_, kShortestBootTimeout) : timeout_;
  return timeout_ != os::Duration{} && os::Clock::now() - since > limit;
}

Whereabouts Crew::whereabouts(int worker) const {
  const Desk& desk = link(worker).desk;
  const Task& awaited = schedule_.tasks(worker).at(0);
  const std::int64_t position = desk.position;
  const bool at_another = desk.ticket != 0 && desk.ticket != awaited.ticket;
  return {awaited.number, at_another ? static_cast<int>(Stage::idle) : position};
}

std::vector<journal::Frame> Crew::stack(int worker, pid_t pid) const {
  const InstepPythonLayout interpreter = link(worker).desk.interpreter;
  const journal::FrameReader reader(interpreter, pid);
  const auto threads =
      interpreter.first_thread == 0 ? std::vector<journal::FrameReader::Thread>() : reader.threads();
  // The list has the newest thread first.
  return threads.empty() ? std::vector<journal::Frame>() : reader.stack(threads.back().state);
}

std::string Crew::last_words(int worker) const {
  const auto& words = link(worker).desk.last_words;
  return {words.begin(), std::ranges::find(words, '\0')};
}

Culprit Crew::blame(int worker, Failure failure, std::int64_t position) {
  return blames_.at(worker).after(failure, position);
}

void Crew::ring_all() {
  for (const auto& each : links_) {
    if (each) {
      each->desk.task_ready.ring();
    }
  }
}

void Crew::dismiss() {
  board().dismissed = true;
  ring_all();
}

void Crew::unlink(int worker) {
  if (const std::unique_ptr<Link> gone = std::move(links_.at(worker))) {
    gone->arrived.clear();
    gone->batches->close();
  }
}

void Crew::close() {
  schedule_.begin(0);
  for (int worker = 0; worker < schedule_.size(); ++worker) {
    unlink(worker);
  }
  board_memory_.close();
}

}  // namespace instep::loader
