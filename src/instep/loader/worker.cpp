#include "instep/loader/worker.hpp"

#include <fcntl.h>
#include <malloc.h>
#include <poll.h>

#include <algorithm>
#include <csignal>
#include <cstdlib>
#include <thread>

#include "instep/os/process.hpp"

namespace instep::loader {
namespace {

constexpr int kLookEveryMilliseconds = 250;
// For the sample in hand, which may be writing a cache.
constexpr std::chrono::seconds kGrace{2};

os::Descriptor duplicate(int descriptor) {
  return os::Descriptor(os::checked(fcntl(descriptor, F_DUPFD_CLOEXEC, 0), "duplicate a descriptor"));
}

// The kernel's parent-death signal follows a thread, and a fork server is not the rank.
[[noreturn]] void watch(const std::shared_ptr<os::Mapping>& memory, const os::Descriptor& rank) {
  os::become_background_thread();
  const Board& board = memory->at<Board>(0);
  pollfd ended{.fd = rank.get(), .events = POLLIN};
  for (os::Time deadline = os::kNever; os::Clock::now() < deadline;) {
    if (poll(&ended, 1, kLookEveryMilliseconds) > 0 || (!rank && kill(board.rank, 0) != 0)) {
      break;
    }
    if (deadline == os::kNever && board.dismissed) {
      deadline = os::Clock::now() + kGrace;
    }
  }
  _exit(0);
}

}  // namespace

Worker::Worker(const Contract& contract, const InstepPythonLayout& interpreter)
    : board_(std::make_shared<os::Mapping>(duplicate(contract.board))),
      desk_memory_(duplicate(contract.desk)),
      desk_(desk_memory_),
      tasks_(std::make_shared<Receiver>(Arena(duplicate(contract.tasks)))),
      batches_(std::make_shared<Sender>(Arena(duplicate(contract.batches)))) {
  desk().interpreter = interpreter;
  note_progress();
  desk().position = static_cast<int>(Stage::starting);
}

void Worker::end_with_rank() const {
  std::thread(watch, board_, os::open_process(board_->at<Board>(0).rank)).detach();
}

void Worker::keep_freed_memory() {
#if defined(__GLIBC__)
  constexpr int kLargestBlock = 32 << 20;  // as large as glibc allows
  if (std::getenv("MALLOC_TRIM_THRESHOLD_") == nullptr && std::getenv("MALLOC_MMAP_THRESHOLD_") == nullptr) {
    mallopt(M_MMAP_THRESHOLD, kLargestBlock);
    mallopt(M_TRIM_THRESHOLD, 8 * kLargestBlock);
  }
#endif
}

std::optional<std::string> Worker::next_task() {
  const Board& board = board_->at<Board>(0);
  std::optional<os::Bell::Ticket> armed;
  while (!board.dismissed) {
    const bool last_look = board.no_more_tasks;
    tasks_->receive(waiting_);
    while (!waiting_.empty() && waiting_.front().ticket < board.first_wanted) {
      waiting_.pop_front();
    }
    if (!waiting_.empty()) {
      Message task = std::move(waiting_.front());
      waiting_.pop_front();
      note_progress();
      desk().ticket.store(task.ticket, std::memory_order_relaxed);
      return std::move(task.bytes);
    }
    if (last_look) {
      break;
    }
    // It does not spin, since the next task is a training step away.
    if (armed) {
      desk().task_ready.sleep(*std::exchange(armed, std::nullopt), os::kNever);
    } else {
      armed = desk().task_ready.arm();
    }
  }
  return std::nullopt;
}

void Worker::send(std::string_view bytes, std::span<const std::span<const std::byte>> parts) {
  batches_->send(desk().ticket.load(std::memory_order_relaxed), bytes, parts);
  note_progress();
  desk().position.store(static_cast<int>(Stage::idle), std::memory_order_relaxed);
  board_->at<Board>(0).batch_ready.ring();
}

int Worker::begin_last_words() {
  auto& words = desk().last_words;
  std::fill(words.begin(), std::ranges::find(words, '\0'), '\0');
  os::checked(lseek(desk_memory_.get(), offsetof(Desk, last_words), SEEK_SET), "seek in shared memory");
  return desk_memory_.get();
}

}  // namespace instep::loader
